#pragma once

#include "core/backend/reduce.hpp"

namespace norma::backend {

struct Sort {};

}  // namespace norma::backend
