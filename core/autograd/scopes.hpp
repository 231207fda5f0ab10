// The guards that change what a thread's operations do: Tape, NoGrad and Autocast. A guard on the heap may end in any
// order and on any thread, and one may start in a static or thread_local destructor.
#pragma once

#include <norma/dtype.hpp>
#include <optional>

namespace norma::detail {

class TapeImpl;

/// One live guard. A NoGrad has neither a tape nor a dtype.
struct Scope {
  const void* owner = nullptr;
  TapeImpl* tape = nullptr;
  std::optional<DType> autocast = {};
  bool ends_autocast = false;  // suspends the Autocasts around it

  bool is_autocast() const { return autocast || ends_autocast; }
};

/// Applies the scope to the calling thread.
void enter(const Scope& scope);
/// Ends the scope of this guard, whichever thread it applies to. Guards of two kinds can have the same address.
void leave(const void* owner, bool is_autocast = false);

/// Applies a scope to the calling thread while it lives.
class ScopeGuard {
 public:
  [[nodiscard]] explicit ScopeGuard(Scope scope) : is_autocast_(scope.is_autocast()) {
    scope.owner = this;
    enter(scope);
  }
  ~ScopeGuard() { leave(this, is_autocast_); }
  ScopeGuard(const ScopeGuard&) = delete;
  ScopeGuard& operator=(const ScopeGuard&) = delete;

 private:
  bool is_autocast_;
};

/// What a thread's live guards add up to.
struct ScopeState {
  TapeImpl* innermost_tape = nullptr;
  TapeImpl* recording_tape = nullptr;  // the innermost one, unless a NoGrad has paused it
  bool is_paused = false;
  std::optional<DType> autocast;
};
const ScopeState& scope_state();

// The dtypes of results that this thread's Autocast has a say in. `natural` is the dtype without one.
inline DType product_dtype(DType natural) {
  return natural == DType::f64 ? natural : scope_state().autocast.value_or(natural);
}
inline DType loss_dtype(DType natural) {
  return scope_state().autocast && size_of(natural) == 2 ? DType::f32 : natural;
}

}  // namespace norma::detail
