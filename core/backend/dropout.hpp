#pragma once

#include "core/backend/reduce.hpp"

namespace norma::backend {

struct Dropout {};

}  // namespace norma::backend
