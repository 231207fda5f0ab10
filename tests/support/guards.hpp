#pragma once

#include "core/backend/allocator.hpp"
#include "tests/support/test.hpp"

namespace checks {

/// While it lives, each new buffer on the device, scratch too, starts as NaN and has margins of NaN, which must be
/// intact when it is freed. So a kernel that skips an element, or reads or writes past an end, fails the test.
class GuardBytes {
 public:
  explicit GuardBytes(Device device);
  ~GuardBytes();
  GuardBytes(const GuardBytes&) = delete;
  GuardBytes& operator=(const GuardBytes&) = delete;

  /// The count of damaged buffers since the last call.
  int take_damaged() { return std::exchange(damaged_, 0); }

 private:
  Device device_;
  backend::CachingAllocator::Inspector inspector_;
  int damaged_ = 0;
};

}  // namespace checks
