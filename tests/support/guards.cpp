#include "tests/support/guards.hpp"

#include <algorithm>
#include <cstdlib>

#include "core/backend/backend.hpp"

namespace checks {

GuardBytes::GuardBytes(Device device) : device_(device) {
  // A memory checker is at work, and margins would hide overruns from it.
  if (std::getenv("NORMA_NO_CACHE") != nullptr) return;
  constexpr std::size_t kMargin = backend::CachingAllocator::Inspector::kMargin;
  inspector_.handed_out = [device](const backend::Block& block) {
    from_blob(block.base, block.bytes + 2 * kMargin, {DType::u8, device}).fill(0xff);
  };
  inspector_.returned = [this](const backend::Block& block) {
    std::array<std::uint8_t, 2 * kMargin> margins{};
    backend::Backend& backend = backend::backend_of(device_);
    backend.download(margins.data(), block.base, kMargin);
    backend.download(margins.data() + kMargin, static_cast<char*>(block.data) + block.bytes, kMargin);
    damaged_ += std::all_of(margins.begin(), margins.end(), [](auto byte) { return byte == 0xff; }) ? 0 : 1;
  };
  (void)rng_state(device);  // it is made at its first use, and would outlive the inspector
  backend::backend_of(device).allocator().inspect(&inspector_);
}

GuardBytes::~GuardBytes() {
  backend::backend_of(device_).allocator().inspect(nullptr);
  CHECK(damaged_ == 0);
}

}  // namespace checks
