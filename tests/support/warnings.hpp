#pragma once

#include <cstdlib>

#include "tests/support/test.hpp"

namespace checks {

/// Runs `body` as a program without NORMA_STRICT would, and returns its warnings.
inline std::vector<std::string> warnings_of(const std::function<void()>& body) {
  std::vector<std::string> messages;
  ops::set_warning_handler([&](std::string_view message) { messages.emplace_back(message); });
  unsetenv("NORMA_STRICT");
  const std::shared_ptr<void> restore(nullptr, [](void* /*nothing*/) {
    setenv("NORMA_STRICT", "1", 1);
    ops::set_warning_handler({});
  });
  body();
  return messages;
}

}  // namespace checks
