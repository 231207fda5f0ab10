// A tensor as the norms' loops see it.
#pragma once

#include <array>

#include "core/cpu/norm/loops.hpp"

HWY_BEFORE_NAMESPACE();
namespace norma::cpu::HWY_NAMESPACE {

/// Room for a strip. The spare elements make neighbouring buffers start in different sets of the L1 cache.
template <class T>
struct alignas(kCacheLine) Buffer : std::array<T, kLongestStrip + 144> {};

/// A tensor as elements of T. One of another dtype goes through a buffer, and T is then wide.
template <class T>
class Elements {
 public:
  Elements(const void* data, DType dtype, bool bypass_cache = false)
      : array_{const_cast<void*>(data), dtype}, bypass_cache_(bypass_cache) {}

  HWY_INLINE const T* read(int64_t offset, int64_t count) {
    if constexpr (std::floating_point<T>) {
      if (converted()) return read_converted(offset, count);
    }
    return array_.as<T>() + offset;
  }

  /// Calls fill(Target<T>), whose loops write `count` elements in runs of `run`.
  template <class Fill>
  void write(int64_t offset, int64_t count, int64_t run, Fill fill) {
    // Runs that are too short to bypass the cache are gathered into one. The 16-bit types wait for arithmetic more
    // than for memory, so they would not gain.
    const bool gathered = bypass_cache_ && run < kShortestUnaligned<T> && count >= kShortestUnaligned<T> &&
                          run * sizeof(T) % kCacheLine != 0;
    const bool buffered = std::floating_point<T> && (converted() || gathered);
    fill(buffered ? Target<T>{buffer_.data(), false} : Target<T>{array_.as<T>() + offset, bypass_cache_});
    if constexpr (std::floating_point<T>) {
      if (buffered) write_buffer(offset, count);
    }
  }

  HWY_INLINE int64_t element_bytes() const { return std::floating_point<T> ? size_of(array_.dtype) : sizeof(T); }
  HWY_INLINE std::uintptr_t address(int64_t offset) const {
    return reinterpret_cast<std::uintptr_t>(array_.data) + offset * element_bytes();
  }

 private:
  HWY_INLINE bool converted() const { return array_.dtype != dtype_of<Wide<T>>(); }

  HWY_NOINLINE const T* read_converted(int64_t offset, int64_t count) {
    return widen(array_ + offset, count, buffer_.data());
  }
  HWY_NOINLINE HWY_FLATTEN void write_buffer(int64_t offset, int64_t count) {
    if (converted()) return narrow(buffer_.data(), count, array_ + offset);
    transform(count, Target<T>{array_.as<T>() + offset, true}, Upcoming<0>{},
              [&](auto p, int64_t i) NORMA_IN_LOOP { return p.load(&buffer_[i]); });
  }

  Buffer<T> buffer_;
  Array array_;
  bool bypass_cache_;
};

template <class T, class... More>
HWY_INLINE Upcoming<1 + sizeof...(More)> upcoming(Ahead ahead, const Elements<T>& first, const More&... more) {
  return {{first.address(ahead.offset), more.address(ahead.offset)...},
          ahead.half_pace ? first.element_bytes() / 2 : first.element_bytes()};
}

}  // namespace norma::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();
