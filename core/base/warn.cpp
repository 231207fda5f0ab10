#include "core/base/warn.hpp"

#include <cstdio>
#include <cstdlib>
#include <norma/warnings.hpp>
#include <set>
#include <string>

#include "core/base/fail.hpp"
#include "core/base/locks.hpp"

namespace norma {
namespace {

struct Warnings {
  std::function<void(std::string_view)> handler;
  std::set<std::string, std::less<>> reported_kinds;
};

/// It is never destroyed, so that a static destructor can warn.
Warnings& warnings() {
  static auto* const instance = new Warnings;
  return *instance;
}

}  // namespace

void detail::report_warning(std::string_view kind, std::string_view message) {
  const char* strict = std::getenv("NORMA_STRICT");
  if (strict != nullptr && std::string_view(strict) == "1") fail("{}", message);
  std::unique_lock lock(mutex_of(Lock::warnings));
  if (!warnings().reported_kinds.emplace(kind).second) return;
  const auto handler = warnings().handler;
  lock.unlock();  // the handler may call Norma
  if (handler) return handler(message);
  std::fputs(fmt::format("Norma warning: {}\n", message).c_str(), stderr);
}

void ops::set_warning_handler(std::function<void(std::string_view message)> handler) {
  const std::lock_guard lock(detail::mutex_of(detail::Lock::warnings));
  warnings().handler = std::move(handler);
  warnings().reported_kinds.clear();
}

}  // namespace norma
