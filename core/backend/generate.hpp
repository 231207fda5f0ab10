// Elements that are a pure function of their index, so every device and thread count gives the same ones.
#pragma once

#include <array>
#include <numbers>

#include "core/backend/scalar.hpp"

namespace norma::backend {

enum class Sequence { count_up, uniform, normal, permutation };

struct RandomState {
  std::uint64_t seed, draws;
};

/// Fills `out`, then counts one more draw in `state`. count_up has no state.
struct Generate {
  Sequence sequence;
  int64_t count;
  Array out;
  RandomState* state;
};

/// Philox4x32-10 (Salmon, Moraes, Dror and Shaw, SC11), with (index, draws) as the counter.
NORMA_INLINE std::array<std::uint64_t, 2> philox(RandomState state, std::uint64_t index) {
  using Word = std::uint32_t;
  std::array<Word, 4> c = {Word(index), Word(index >> 32), Word(state.draws), Word(state.draws >> 32)};
  std::array<Word, 2> key = {Word(state.seed), Word(state.seed >> 32)};
#ifndef __CUDACC__
#pragma GCC unroll 10  // so that a loop around this becomes vectors
#endif
  for (int round = 0; round < 10; ++round) {
    const std::uint64_t first = std::uint64_t{0xD2511F53} * c[0];
    const std::uint64_t second = std::uint64_t{0xCD9E8D57} * c[2];
    c = {Word(second >> 32) ^ c[1] ^ key[0], Word(second), Word(first >> 32) ^ c[3] ^ key[1], Word(first)};
    key = {key[0] + 0x9E3779B9U, key[1] + 0xBB67AE85U};
  }
  return {c[0] | std::uint64_t{c[1]} << 32, c[2] | std::uint64_t{c[3]} << 32};
}

/// The top `digits` bits as a fraction in [0, 1).
NORMA_INLINE double fraction(std::uint64_t bits, int digits) {
  return static_cast<double>(bits >> (64 - digits)) / static_cast<double>(std::uint64_t{1} << digits);
}

/// A Feistel network is a bijection on 2·half bits; applied until the value is below `count`, it is one on those.
NORMA_INLINE int64_t permuted(RandomState state, int64_t index, int64_t count) {
  int half = 2;
  while ((count - 1) >> (2 * half) != 0) ++half;
  const std::uint64_t mask = (std::uint64_t{1} << half) - 1;
  const std::uint64_t rounds = half < 6 ? 16 : 6;  // a small domain mixes slowly
  auto value = static_cast<std::uint64_t>(index);
  do {
    for (std::uint64_t round = 0; round < rounds; ++round) {
      const std::uint64_t right = value & mask;
      // Addition, because a network of exclusive-ors makes even permutations only.
      value = right << half | (((value >> half) + philox(state, right | round << 32)[0]) & mask);
    }
  } while (value >= static_cast<std::uint64_t>(count));
  return static_cast<int64_t>(value);
}

NORMA_INLINE void generate_element(const Generate& job, int64_t index) {
  if (job.sequence == Sequence::count_up) return job.out.store(index, index);
  if (job.sequence == Sequence::permutation) return job.out.store(index, permuted(*job.state, index, job.count));
  const std::array<std::uint64_t, 2> bits = philox(*job.state, index);
  if (job.sequence == Sequence::uniform) {
    // Only the digits that the dtype holds, so that nothing rounds up to 1.
    const DType dtype = job.out.dtype;
    const int digits = dtype == DType::f64 ? 53 : (dtype == DType::f32 ? 24 : (dtype == DType::f16 ? 11 : 8));
    return job.out.store(index, fraction(bits[0], digits));
  }
  const double radius = std::sqrt(-2 * std::log(1 - fraction(bits[0], 53)));
  job.out.store(index, radius * std::cos(2 * std::numbers::pi * fraction(bits[1], 53)));
}

}  // namespace norma::backend
