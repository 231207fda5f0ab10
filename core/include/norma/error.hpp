#pragma once

#include <norma/export.hpp>
#include <stdexcept>

namespace norma {

/// Everything that Norma throws. what() names the operation, what it got and what it needs.
struct NORMA_API Error : std::runtime_error {
  using runtime_error::runtime_error;
};

struct NORMA_API OutOfMemory : Error {
  using Error::Error;
};

}  // namespace norma
