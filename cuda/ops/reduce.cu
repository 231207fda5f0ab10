// Sums and maxima over one axis, in a fixed order. A long axis is cut into chunks, which a second launch merges.
#include "core/backend/reduce.hpp"
#include "cuda/primitives/launch.cuh"
#include "cuda/primitives/pack.cuh"
#include "cuda/primitives/thread_group.cuh"

namespace norma::gpu {
namespace {

constexpr int kThreads = 256, kLoadsInFlight = 4;

/// Calls use(load(j), j) for j = first, first + step, ... below `last`, with several loads in flight.
template <class Load, class Use>
NORMA_DEVICE void each_loaded(int64_t first, int64_t last, int step, Load load, Use use) {
  constexpr int kLoads = kLoadsInFlight * (sizeof(load(0)) <= 2 ? 4 : (sizeof(load(0)) <= 4 ? 2 : 1));
  const auto round = [&](auto exists) {
    const auto loaded =
        make_pack<kLoads>([&](int i) { return exists(i) ? load(first + i * step) : decltype(load(0)){}; });
    each_element<kLoads>([&](int i) {
      if (exists(i)) use(loaded[i], first + i * step);
    });
  };
#pragma unroll 1
  for (; first + (kLoads - 1) * step < last; first += kLoads * step) round([](int) { return true; });
  if (first < last) round([&](int i) { return first + i * step < last; });
}

// A reader takes this thread's share of places [first, last) into kColumns totals. `start` is the offset of place 0.

/// V neighbouring columns as one pack.
template <class T, int V>
struct Columns {
  static constexpr int kColumns = V, kPlaces = 1;
  const T* in;

  template <class Accumulator>
  NORMA_DEVICE void read(Pack<Accumulator, V>& totals, int64_t start, int64_t pitch, int64_t first,
                         int64_t last) const {
    each_loaded(
        first + threadIdx.y, last, blockDim.y, [&](int64_t j) { return load_raw<T, V>(in + start + j * pitch); },
        [&](const Raw<T, V>& raw, int64_t j) {
          const auto values = widen<typename Accumulator::Value, T, V>(raw);
          each_element<V>([&](int e) { totals[e].add(values[e], j); });
        });
  }
};

/// The same for the columns of an activation's gradient, which it writes on its way.
template <MapOp Slope, class T, int V = kPackBytes / sizeof(T)>
struct SlopeColumns {
  static constexpr int kColumns = V, kPlaces = 1;
  const T *dy, *x;
  T* dx;

  NORMA_DEVICE void read(Pack<SumOf<float>, V>& totals, int64_t start, int64_t pitch, int64_t first,
                         int64_t last) const {
    using Both = Pack<Raw<T, V>, 2>;
    each_loaded(
        first + threadIdx.y, last, blockDim.y,
        [&](int64_t j) {
          return Both{load_raw<T, V>(dy + start + j * pitch), load_raw<T, V>(x + start + j * pitch)};
        },
        [&](const Both& raw, int64_t j) {
          const auto grads = widen<float, T, V>(raw[0]), at = widen<float, T, V>(raw[1]);
          const auto values = make_pack<V>([&](int e) { return evaluate<Slope>(grads[e], at[e], 0.0F); });
          if (dx != nullptr) store_pack(dx + start + j * pitch, values);
          each_element<V>([&](int e) { totals[e].add(values[e], j); });
        });
  }
};

/// Contiguous elements: in packs between its first and its last 16-byte boundary, and one by one outside them.
template <class T>
struct Contiguous {
  static constexpr int kColumns = 1, kPlaces = 16 / sizeof(T);
  const T* in;

  template <class Accumulator>
  NORMA_DEVICE void read(Pack<Accumulator, 1>& totals, int64_t start, int64_t /*pitch*/, int64_t first,
                         int64_t last) const {
    using A = typename Accumulator::Value;
    const T* values = in + start;
    const auto one_by_one = [&](int64_t from, int64_t to) {
#pragma unroll 1
      for (int64_t j = from + threadIdx.y; j < to; j += blockDim.y) totals[0].add(convert<A>(values[j]), j);
    };
    const int64_t to_boundary = -reinterpret_cast<std::uintptr_t>(values + first) % 16 / sizeof(T);
    const int64_t body = min(last, first + to_boundary);
    const int64_t tail = last - (last - body) % kPlaces;
    one_by_one(first, body);
    each_loaded(
        body + threadIdx.y * kPlaces, tail, blockDim.y * kPlaces,
        [&](int64_t j) { return load_raw<T, kPlaces>(values + j); },
        [&](const Raw<T, kPlaces>& raw, int64_t j) {
          const auto values = widen<A, T, kPlaces>(raw);
          Accumulator pack;
          each_element<kPlaces>([&](int e) { pack.add(values[e], j + e); });
          totals[0].merge(pack);
        });
    one_by_one(tail, last);
  }
};

/// The chunks' results.
template <class Accumulator>
struct Partials {
  static constexpr int kColumns = 1, kPlaces = 1;
  const Accumulator* in;

  NORMA_DEVICE void read(Pack<Accumulator, 1>& totals, int64_t start, int64_t pitch, int64_t first,
                         int64_t last) const {
    each_loaded(
        first + threadIdx.y, last, blockDim.y, [&](int64_t j) { return in[start + j * pitch]; },
        [&](const Accumulator& part, int64_t /*j*/) { totals[0].merge(part); });
  }
};

/// How the work is cut. A block is [z: outer, y: along the axis, x: inner], and a grid is [outer, chunk, across].
struct Cuts {
  Around sizes;
  unsigned across, chunks;
  int64_t chunk_length;
};

/// With more than one chunk, the results go to `partials`, which is [outer, chunk, inner].
template <class Accumulator, class Reader>
__global__ void __launch_bounds__(kThreads)
    reduce_kernel(const __grid_constant__ Reduce job, const Cuts cuts, const Reader reader, Accumulator* partials) {
  constexpr int kColumns = Reader::kColumns;
  using Totals = Pack<Accumulator, kColumns>;
  const Around sizes = cuts.sizes;
  const int64_t inner = (int64_t{blockIdx.x % cuts.across} * blockDim.x + threadIdx.x) * kColumns;
  const int64_t chunk = blockIdx.x / cuts.across % cuts.chunks;
  const int64_t outer = int64_t{blockIdx.x / cuts.across / cuts.chunks} * blockDim.z + threadIdx.z;
  const bool active = inner < sizes.inner && outer < sizes.outer;
  wait_for_earlier_kernels();

  Totals totals;
  if (active) {
    reader.read(totals, outer * sizes.length * sizes.inner + inner, sizes.inner, chunk * cuts.chunk_length,
                min(sizes.length, (chunk + 1) * cuts.chunk_length));
  }
  auto* shared =
      reinterpret_cast<Totals*>(shared_memory()) + (threadIdx.z * blockDim.y + threadIdx.y) * blockDim.x + threadIdx.x;
  for (unsigned half = blockDim.y / 2; half > 0; half /= 2) {
    if (threadIdx.y >= half && threadIdx.y < 2 * half) *shared = totals;
    // Once the threads that are left share a warp, the others need not keep them company.
    2 * half* blockDim.x > 32 ? __syncthreads() : __syncwarp();
    if (threadIdx.y >= half) continue;
    const Totals others = shared[half * blockDim.x];
    each_element<kColumns>([&](int e) { totals[e].merge(others[e]); });
  }
  if (!active || threadIdx.y != 0) return;
  each_element<kColumns>([&](int e) {
    if (cuts.chunks == 1) return totals[e].store(job, outer * sizes.inner + inner + e);
    partials[(outer * cuts.chunks + chunk) * sizes.inner + inner + e] = totals[e];
  });
}

template <class Accumulator, class Reader>
void reduce_with(Queue& queue, const Reduce& job, Around sizes, Reader reader) {
  constexpr bool kIsLast = std::is_same_v<Reader, Partials<Accumulator>>;
  const int64_t columns = sizes.inner / Reader::kColumns;
  const int64_t loads = ceil_div(sizes.length, Reader::kPlaces);
  const int x = threads_for(columns, sizes.length > 8 ? 32 : kThreads);
  // Where there are rows enough to fill the GPU, a warp for each is enough.
  const bool warp_per_row = x == 1 && sizes.outer >= 64 * queue.properties().sm_count && loads <= 2048;
  const int y = threads_for(loads / kLoadsInFlight, warp_per_row ? 32 : kThreads / x);
  const int z = threads_for(sizes.outer, std::min(64, kThreads / (x * y)));
  const int64_t across = ceil_div(columns, x);
  const int64_t blocks = across * ceil_div(sizes.outer, z);

  // Enough chunks to fill the GPU, and to keep each thread's chain of sums short.
  const int64_t chain = ceil_div(loads, y);
  const int64_t to_fill = std::min(chain / 16, ceil_div<int64_t>(32 * queue.properties().sm_count, blocks));
  const int64_t wanted = kIsLast ? 1 : std::max<int64_t>({1, to_fill, ceil_div(chain, 256)});
  const int64_t chunk_length =
      round_up<int64_t>(ceil_div(std::max<int64_t>(sizes.length, 1), wanted), kLoadsInFlight * y * Reader::kPlaces);
  const int64_t chunks = std::max<int64_t>(1, ceil_div(sizes.length, chunk_length));
  auto* partials = queue.scratch<Accumulator>(chunks > 1 ? sizes.outer * chunks * sizes.inner : 0);
  launch(queue, reduce_kernel<Accumulator, Reader>,
         {blocks * chunks, dim3(x, y, z), x * y * z * Reader::kColumns * int{sizeof(Accumulator)}}, job,
         {sizes, static_cast<unsigned>(across), static_cast<unsigned>(chunks), chunk_length}, reader, partials);
  if constexpr (!kIsLast) {
    if (chunks > 1)
      reduce_with<Accumulator>(queue, job, {sizes.outer, chunks, sizes.inner}, Partials<Accumulator>{partials});
  }
}

}  // namespace

bool sum_slopes(Queue& queue, const SlopeSums& job) {
  if (job.in.dtype != DType::bf16 || !are_aligned(kPackBytes, job.in.data, job.x.data, job.sizes.inner * sizeof(BF16)))
    return false;
  const auto run_if = [&]<MapOp... Slopes>() {
    const auto run = [&]<MapOp Slope>() {
      reduce_with<SumOf<float>>(queue, job, job.sizes,
                                SlopeColumns<Slope, BF16>{job.in.as<BF16>(), job.x.as<BF16>(), job.dx.as<BF16>()});
      return true;
    };
    return ((job.slope == Slopes && run.template operator()<Slopes>()) || ...);
  };
  return run_if.
  operator()<MapOp::multiply, MapOp::relu_grad, MapOp::silu_grad, MapOp::gelu_grad, MapOp::gelu_tanh_grad>();
}

void reduce(Queue& queue, const Reduce& job) {
  with_type(job.in.dtype, [&](auto type) {
    using T = decltype(type);
    constexpr bool kIsFloat = !std::is_integral_v<T> && !std::is_same_v<T, Bool>;
    using A = std::conditional_t<kIsFloat, Wide<T>, int64_t>;
    constexpr int kWidth = kIsFloat ? 16 / sizeof(T) : 1;
    const T* in = job.in.as<T>();
    with_accumulator<A, A>(job.op, [&](auto empty) {
      using Accumulator = decltype(empty);
      if (job.sizes.inner == 1) return reduce_with<Accumulator>(queue, job, job.sizes, Contiguous<T>{in});
      if (job.sizes.inner % kWidth == 0 && are_aligned(16, in)) {
        return reduce_with<Accumulator>(queue, job, job.sizes, Columns<T, kWidth>{in});
      }
      reduce_with<Accumulator>(queue, job, job.sizes, Columns<T, 1>{in});
    });
  });
}

}  // namespace norma::gpu
