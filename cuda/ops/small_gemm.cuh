// One warp's product of 32 lines of a with 32 lines of b, over a slice of 16 places of k. Each lane loads a patch of
// four lines by four places from each operand, straight into its registers.
#pragma once

#include "cuda/primitives/pack.cuh"

namespace norma::gpu {

inline constexpr int kTile = 32, kSlice = 16;

/// Stands for f32 operands that may be rounded to tf32.
struct TF32 {};

/// Whether a product that runs in the type P uses the tensor cores.
template <class P>
inline constexpr bool kUsesMma =
#if __CUDA_ARCH__ >= 800
    !std::is_same_v<P, float>;
#else
    false;
#endif

NORMA_DEVICE int first_line() { return threadIdx.x % kWarpSize / 4 * 4; }
NORMA_DEVICE int first_place() { return threadIdx.x % 4 * 4; }

/// A lane's share of the tile: rows from 4·(share / 4), and columns from 8·(share % 4).
using Totals = Pack<Pack<float, 8>, 4>;

/// The tensor cores fix the shares. Without them, near lanes read the same operands, which shared memory serves at
/// once.
template <class P>
NORMA_DEVICE int own_share() {
  const int lane = threadIdx.x % kWarpSize;
  return kUsesMma<P> ? lane : (lane & 25) | (lane & 2) << 1 | (lane & 4) >> 1;
}

/// A warp's shared memory. Each use shuffles the packs of a row, so that the lanes of one store meet in no bank.
struct WarpMemory {
  Pack<float, 4> rows[kTile][kTile / 4];

  NORMA_DEVICE Pack<float, 4>& result(int row, int pack) { return rows[row][pack ^ (row / 4 % 2)]; }
  NORMA_DEVICE Pack<float, 4>& operand(int which, int row, int pack) {
    return rows[which * kSlice + row][pack ^ (row % 4 * 2)];
  }
};

template <class P>
NORMA_DEVICE float rounded(float value) {
  if constexpr (sizeof(P) == 2) return convert<float>(convert<P>(value));
  return value;
}

/// Four runs of four neighbours in memory: lines if AlongK, else places.
template <class T, bool AlongK>
struct Patch {
  Raw<T, 4> runs[4];

  NORMA_DEVICE float at(int line, int place) const {
    return widen<float, T, 4>(runs[AlongK ? line : place])[AlongK ? place : line];
  }

  /// A line as the tensor cores take it: in two words of 16-bit values, or in four of tf32.
  template <class P>
  NORMA_DEVICE auto words(int line) const {
    if constexpr (std::is_same_v<P, TF32>) {
      return make_pack<4>([&](int place) {
        unsigned word;
        asm("cvt.rna.tf32.f32 %0, %1;" : "=r"(word) : "f"(at(line, place)));
        return word;
      });
    } else if constexpr (!std::is_same_v<P, T>) {
      return narrow<P>(make_pack<4>([&](int place) { return at(line, place); }));
    } else if constexpr (AlongK) {
      return runs[line];
    } else {
      return make_pack<2>([&](int w) {
        return __byte_perm(runs[2 * w][line / 2], runs[2 * w + 1][line / 2], line % 2 == 0 ? 0x5410 : 0x7632);
      });
    }
  }
};

/// The lanes swap their patches through shared memory.
template <class P, class A, class B>
NORMA_DEVICE void add_with_fma(const A& a, const B& b, Totals& totals, WarpMemory& memory) {
  __syncwarp();
  each_element<4>([&](int j) {
    const int row = 4 * j + first_place() / 4;
    memory.operand(0, row, first_line() / 4) = make_pack<4>([&](int i) { return rounded<P>(a.at(i, j)); });
    memory.operand(1, row, first_line() / 4) = make_pack<4>([&](int i) { return rounded<P>(b.at(i, j)); });
  });
  __syncwarp();
  const int share = own_share<P>();
#pragma unroll 1
  for (int first = 0; first < kSlice; first += 4) {
    each_element<4>([&](int j) {
      const auto read = [&](int which, int pack) { return memory.operand(which, first / 4 * 4 + j, pack); };
      const Pack<float, 4> left = read(0, share / 4);
      const Pack<float, 4> right[2] = {read(1, share % 4 * 2), read(1, share % 4 * 2 + 1)};
      each_element<4>([&](int i) {
        each_element<8>([&](int c) { totals[i][c] = fmaf(left[i], right[c / 4][c % 4], totals[i][c]); });
      });
    });
  }
}

/// An mma wants rows g and g + 8 of a, and column g of b, from lane 4g + t, and gives it columns 2t and 2t + 1 of
/// those rows. Any order of rows, columns and places is as good as another, so each lane passes what it has loaded.
template <class P, class A, class B>
NORMA_DEVICE void add_with_mma(const A& a, const B& b, Totals& totals) {
  const auto left = make_pack<4>([&](int i) { return a.template words<P>(i); });
  const auto right = make_pack<4>([&](int i) { return b.template words<P>(i); });
#define NORMA_MMA(shape, type)                                                                                \
  asm("mma.sync.aligned." shape ".row.col.f32." type "." type                                                 \
      ".f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"                                  \
      : "+f"(totals[i][c]), "+f"(totals[i][c + 4]), "+f"(totals[i + 1][c]), "+f"(totals[i + 1][c + 4])        \
      : "r"(left[i][w]), "r"(left[i + 1][w]), "r"(left[i][w + 1]), "r"(left[i + 1][w + 1]), "r"(right[c][w]), \
        "r"(right[c][w + 1]))
#pragma unroll
  for (int step = 0; step < (sizeof(P) == 2 ? 8 : 16); ++step) {
    const int w = step / 8 * 2, i = step / 4 % 2 * 2, c = step % 4;
    if constexpr (std::is_same_v<P, BF16>) NORMA_MMA("m16n8k16", "bf16");
    if constexpr (std::is_same_v<P, F16>) NORMA_MMA("m16n8k16", "f16");
    if constexpr (std::is_same_v<P, TF32>) NORMA_MMA("m16n8k8", "tf32");
  }
#undef NORMA_MMA
}

/// What one warp has added up.
template <class P>
struct WarpTotals {
  WarpMemory& memory;
  bool sums_rows;
  Totals totals = {};
  Pack<float, 4> row_sums = {};

  template <class A, class B>
  NORMA_DEVICE void add(const A& a, const B& b) {
    if (sums_rows) {
#pragma unroll
      for (int i = 0; i < 4; ++i) row_sums[i] += (a.at(i, 0) + a.at(i, 1)) + (a.at(i, 2) + a.at(i, 3));
    }
    if constexpr (kUsesMma<P>) {
      add_with_mma<P>(a, b, totals);
    } else {
      add_with_fma<P>(a, b, totals, memory);
    }
  }

  NORMA_DEVICE void leave_tile() {
    const int share = own_share<P>();
    __syncwarp();
    each_element<8>([&](int part) {
      memory.result(share / 4 * 4 + part / 2, share % 4 * 2 + part % 2) =
          make_pack<4>([&](int c) { return totals[part / 2][part % 2 * 4 + c]; });
    });
  }

  /// In the first row of the memory.
  NORMA_DEVICE void leave_row_sums() {
    for (int distance = 1; distance < 4; distance *= 2) {
      each_element<4>([&](int i) { row_sums[i] += __shfl_xor_sync(kWholeWarp, row_sums[i], distance); });
    }
    if (first_place() == 0) memory.rows[0][first_line() / 4] = row_sums;
  }
};

}  // namespace norma::gpu
