#pragma once

#include "core/backend/reduce.hpp"

namespace norma::backend {

struct Clip {};

}  // namespace norma::backend
