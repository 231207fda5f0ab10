// Random numbers, and dropout.
#include <hwy/contrib/math/math-inl.h>

#include <algorithm>
#include <cstring>

#include "core/cpu/convert.hpp"
#include "core/cpu/kernels.hpp"

HWY_BEFORE_NAMESPACE();
namespace norma::cpu::HWY_NAMESPACE {
namespace {

constexpr int64_t kRandomRun = 256, kChains = 4;

HWY_NOINLINE void draw_mask(RandomState key, std::uint32_t last_dropped, int64_t first, int64_t last,
                            std::uint8_t* mask) {
  for (int64_t group = first; group < last; ++group) mask[group] = kept_of_group(key, last_dropped, group);
}

/// Sets `kept` for the `count` elements from `first` on in memory.
HWY_NOINLINE void read_mask(const std::uint8_t* mask, Around sizes, int64_t first, int64_t count, std::uint8_t* kept) {
  if (sizes.length == 1) {
    for (int64_t i = 0; i < count; i += kMaskGroup) {
      // Byte e gets bit e.
      static_assert(std::endian::native == std::endian::little);
      const std::uint64_t bytes = mask[(first + i) / kMaskGroup] * 0x0101010101010101U & 0x8040201008040201U;
      std::memcpy(kept + i, &bytes, sizeof bytes);
    }
    return;
  }
  for (int64_t i = 0, pixel = first / sizes.length, channel = first % sizes.length; i < count; ++pixel, channel = 0) {
    std::uint64_t index = (pixel / sizes.inner * sizes.length + channel) * sizes.inner + pixel % sizes.inner;
    for (const int64_t end = std::min(count, i + sizes.length - channel); i < end; ++i, index += sizes.inner) {
      kept[i] = mask[index / kMaskGroup] >> index % kMaskGroup & 1U;
    }
  }
}

template <class A>
void drop_run(const Dropout& job, const std::uint8_t* mask, int64_t first, int64_t count) {
  std::array<std::uint8_t, kRandomRun> kept;
  alignas(64) std::array<A, kRandomRun> buffer;
  read_mask(mask, job.sizes, first, count, kept.data());
  const A* x = widen(job.x + first, count, buffer.data());
  const auto scale = static_cast<A>(job.scale);
#pragma omp simd
  for (int64_t i = 0; i < count; ++i) {
    const A scaled = x[i] * scale;
    buffer[i] = kept[i] != 0 ? scaled : 0;
  }
  narrow(buffer.data(), count, job.out + first);
}

/// Writes the two fractions that generate_element() takes from philox(), for kChains vectors of indices. The rounds of
/// one vector would wait for each other. Each word is the low half of a lane, and the high half does not matter.
HWY_INLINE void draw_fractions(RandomState state, int64_t first, std::array<double*, 2> fractions) {
  const hn::ScalableTag<std::uint64_t> d;
  const hn::ScalableTag<std::uint32_t> halves;
  const hn::ScalableTag<double> real;
  std::array<std::array<hn::Vec<decltype(d)>, 4>, kChains> chains;
  for (int64_t k = 0; k < kChains; ++k) {
    const auto index = hn::Iota(d, first + k * hn::Lanes(d));
    chains[k] = {index, hn::ShiftRight<32>(index), hn::Set(d, state.draws), hn::Set(d, state.draws >> 32)};
  }
  for (std::uint64_t round = 0; round < 10; ++round) {
    const auto key0 = hn::Set(d, state.seed + round * 0x9E3779B9),
               key1 = hn::Set(d, (state.seed >> 32) + round * 0xBB67AE85);
    for (auto& c : chains) {
      const auto a = hn::MulEven(hn::Set(halves, 0xD2511F53), hn::BitCast(halves, c[0]));
      const auto b = hn::MulEven(hn::Set(halves, 0xCD9E8D57), hn::BitCast(halves, c[2]));
      c = {hn::Xor(hn::ShiftRight<32>(b), hn::Xor(c[1], key0)), b, hn::Xor(hn::ShiftRight<32>(a), hn::Xor(c[3], key1)),
           a};
    }
  }
  for (int64_t k = 0; k < 2 * kChains; ++k) {
    const auto* words = &chains[k / 2][k % 2 * 2];
    const auto bits = hn::ShiftRight<11>(hn::Or(hn::And(words[0], hn::Set(d, ~0U)), hn::ShiftLeft<32>(words[1])));
    const auto whole = hn::ConvertTo(real, hn::BitCast(hn::ScalableTag<int64_t>(), bits));
    hn::Store(hn::Mul(whole, hn::Set(real, 0x1p-53)), real, fractions[k % 2] + k / 2 * hn::Lanes(d));
  }
}

/// Normal numbers in a dtype narrower than f64, with the bits that generate_element() gives.
HWY_NOINLINE void draw_normal_run(const Generate& job, int64_t first, int64_t count) {
  alignas(64) std::array<double, kRandomRun> values, turns;
  const hn::ScalableTag<double> d;
  for (int64_t i = 0; i < count; i += kChains * hn::MaxLanes(d))
    draw_fractions(*job.state, first + i, {&values[i], &turns[i]});
  for (int64_t i = 0; i < count; i += hn::MaxLanes(d)) {
    const auto log = hn::Log(d, hn::Sub(hn::Set(d, 1), hn::Load(d, &values[i])));
    const auto angle = hn::Mul(hn::Set(d, 2 * std::numbers::pi), hn::Load(d, &turns[i]));
    hn::Store(hn::Mul(hn::Sqrt(hn::Mul(hn::Set(d, -2), log)), hn::Cos(d, angle)), d, &values[i]);
  }
  narrow(values.data(), count, job.out + first);
  // Highway's functions differ from the C library's in the last few bits. That matters only near a tie of the
  // rounding, and each tie of a narrower dtype ends in 28 zeros.
  int64_t ties = 0;
  for (int64_t i = 0; i < count; ++i) ties += ((std::bit_cast<std::uint64_t>(values[i]) + 64) & 0xfffff80) == 0 ? 1 : 0;
  for (int64_t i = 0; ties > 0 && i < count; ++i) generate_element(job, first + i);
}

}  // namespace

void generate(const Generate& job) {
  parallel_for(job.count, job.count * 64, [&](int64_t first, int64_t last) {
    if (job.sequence == Sequence::normal && job.out.dtype != DType::f64) {
      for (; first < last; first += kRandomRun) draw_normal_run(job, first, std::min(kRandomRun, last - first));
    }
    for (; first < last; ++first) generate_element(job, first);
  });
}

/// First the mask, with a bit for each element in row-major order, and then one pass in the order of memory.
void dropout(const Dropout& job) {
  const int64_t count = job.sizes.outer * job.sizes.length * job.sizes.inner, groups = ceil_div(count, kMaskGroup);
  const Scratch<std::uint8_t> mask(groups);
  parallel_for(groups, groups * 32,
               [&](int64_t first, int64_t last) { draw_mask(*job.key, job.last_dropped, first, last, mask.data()); });
  const auto drop = job.x.dtype == DType::f64 ? drop_run<double> : drop_run<float>;
  parallel_for(ceil_div(count, kRandomRun), count * 8, [&](int64_t first, int64_t last) {
    for (int64_t at = first * kRandomRun; at < last * kRandomRun; at += kRandomRun) {
      drop(job, mask.data(), at, std::min(kRandomRun, count - at));
    }
  });
}

}  // namespace norma::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();
