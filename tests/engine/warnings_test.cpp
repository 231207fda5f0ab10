#include "tests/support/warnings.hpp"

#include "core/base/warn.hpp"

CPU_TEST("warnings: each kind is reported once, until a handler is set again") {
  const auto warn_thrice = [] {
    for (int i = 0; i < 3; ++i) warn("first: {}", i);
    warn("second");
  };
  const std::vector<std::string> expected = {"first: 0", "second"};
  CHECK(warnings_of(warn_thrice) == expected);
  CHECK(warnings_of(warn_thrice) == expected);
}

CPU_TEST("warnings: the tests are strict, and then every warning throws") {
  for (int i = 0; i < 2; ++i) CHECK_ERROR(warn("op: got {}", 3), "op: got 3");
}
