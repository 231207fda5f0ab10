#pragma once

#include <stdexcept>

namespace norma {

/// Everything that Norma throws. what() names the operation, what it got and what it needs.
struct Error : std::runtime_error {
  using runtime_error::runtime_error;
};

struct OutOfMemory : Error {
  using Error::Error;
};

}  // namespace norma
