#pragma once

#include "core/backend/reduce.hpp"

namespace norma::backend {

struct Scan {};

}  // namespace norma::backend
