// The exceptions that Norma throws.
#pragma once

#include <norma/export.hpp>
#include <stdexcept>

namespace norma {

/// The base of the exceptions that Norma throws. `what()` names the operation, what it got and what it needs. The
/// library goes on working after an Error.
struct NORMA_API Error : std::runtime_error {
  using runtime_error::runtime_error;
};

/// A device had no memory for a tensor, even after its cache was emptied.
struct NORMA_API OutOfMemory : Error {
  using Error::Error;
};

}  // namespace norma
