// One list has the guards of all threads, and each thread keeps only a summary of its own, which needs no lock to read.
// Neither has a destructor, so both outlive every user.
#include "core/autograd/scopes.hpp"

#include <algorithm>
#include <atomic>
#include <cstdint>
#include <vector>

#include "core/base/locks.hpp"

namespace norma::detail {
namespace {

struct LiveScope {
  Scope scope;
  std::uint64_t thread;
};

struct ScopeList {
  std::vector<LiveScope> live;  // the oldest first
  std::uint64_t threads = 0;    // numbers them, because the system gives the id of an ended thread to a new one
};

ScopeList& scope_list() {
  static auto* const instance = new ScopeList;
  return *instance;
}

/// Counts the guards that have ended on another thread than their own, whose summary is then out of date.
constinit std::atomic<std::uint64_t> foreign_ends = 0;

struct ScopeSummary {
  ScopeState state;
  std::uint64_t thread = 0, foreign_ends = 0;
};
constinit thread_local ScopeSummary scope_summary;

/// The caller holds the lock.
void summarise_scopes() {
  ScopeState state;
  for (const auto& [scope, thread] : scope_list().live) {
    if (thread != scope_summary.thread) continue;
    if (scope.is_autocast()) {
      state.autocast = scope.autocast;
    } else {
      state.recording_tape = scope.tape;
      state.is_paused = scope.tape == nullptr;
      if (scope.tape != nullptr) state.innermost_tape = scope.tape;
    }
  }
  scope_summary.state = state;
  scope_summary.foreign_ends = foreign_ends;
}

}  // namespace

void enter(const Scope& scope) {
  const std::lock_guard lock(mutex_of(Lock::scopes));
  if (scope_summary.thread == 0) scope_summary.thread = ++scope_list().threads;
  scope_list().live.push_back({scope, scope_summary.thread});
  summarise_scopes();
}

void leave(const void* owner, bool is_autocast) {
  const std::lock_guard lock(mutex_of(Lock::scopes));
  std::vector<LiveScope>& live = scope_list().live;
  const auto found = std::find_if(live.rbegin(), live.rend(), [&](const LiveScope& entry) {
    return entry.scope.owner == owner && entry.scope.is_autocast() == is_autocast;
  });
  if (found == live.rend()) return;
  if (found->thread != scope_summary.thread) ++foreign_ends;
  live.erase(std::next(found).base());
  summarise_scopes();
}

const ScopeState& scope_state() {
  const ScopeSummary& summary = scope_summary;
  if (summary.foreign_ends != foreign_ends) {
    const std::lock_guard lock(mutex_of(Lock::scopes));
    summarise_scopes();
  }
  return summary.state;
}

}  // namespace norma::detail
