#pragma once

#include "tests/support/norm_case.hpp"

namespace bench {

struct Case {
  std::string key;  // "op,shape,arg,dtype", as in the file
  std::string options;
  checks::NormCase norm;
};

/// Reads a CSV file whose columns begin with op, shape, arg and dtype; see docs/benchmarks.md.
std::vector<Case> read_cases(const std::filesystem::path& path);

}  // namespace bench
