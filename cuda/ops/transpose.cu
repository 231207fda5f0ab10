// A copy whose input and result are contiguous along different axes. A block reads a tile along the one into shared
// memory, as f32, and writes it along the other.
#include "cuda/ops/map.cuh"
#include "cuda/ops/policy.hpp"

namespace norma::gpu {
namespace {

constexpr int kIn = 0, kOut = 1;
constexpr int kTileThreads = kTransposePolicy.threads;

/// Side k, the input or the result, is contiguous along the tile's axis k.
struct Transpose {
  Array arrays[2];
  int64_t sizes[2], row_strides[2];  // the stride of side k along the other axis
  int tile[2];
  bool in_packs[2];
  // The grid of tiles, innermost first: the tile's axis `first_axis`, its other axis, and then those of the batch.
  int first_axis, rank;
  unsigned counts[kMaxRank];
  int64_t strides[2][kMaxRank];
};

/// A tile as one side has it: `rows` contiguous runs of `length` elements. A pack may go on into the next row if the
/// rows follow one another.
class TileSide {
 public:
  /// The steps lead to the next column and the next row in shared memory.
  NORMA_DEVICE TileSide(int rows, int length, int64_t row_stride, int column_step, int row_step)
      : count_(rows * length),
        length_(length),
        column_step_(column_step),
        row_step_(row_step),
        reciprocal_(ceil_div(1U << 31, length)),
        row_stride_(row_stride) {}

  template <class T, int V>
  NORMA_DEVICE void read(const T* from) const {
    if (V == 1 && has_columns()) return read_column(from);
    constexpr int kLoads = V > 1 ? kTransposePolicy.packs : kTransposePolicy.single_elements, kStep = kTileThreads * V;
#pragma unroll 1
    for (int first = threadIdx.x * V; first < count_; first += kLoads * kStep) {
      const auto packs = make_pack<kLoads>([&](int p) {
        return first + p * kStep < count_ ? load_raw<T, V>(from + offset(first + p * kStep)) : Raw<T, V>{};
      });
      each_element<kLoads>([&](int p) {
        if (first + p * kStep >= count_) return;
        const auto values = widen<float, T, V>(packs[p]);
        each_place<V>(first + p * kStep, [&](int e, float& place) { place = values[e]; });
      });
    }
  }

  template <class T, int V>
  NORMA_DEVICE void write(T* to) const {
#pragma unroll 2
    for (int first = threadIdx.x * V; first < count_; first += kTileThreads * V) {
      Pack<float, V> values;
      each_place<V>(first, [&](int e, float place) { values[e] = place; });
      store_pack(to + offset(first), values);
    }
  }

  /// A gap after every 32 words spreads the elements of neighbouring packs over the banks.
  NORMA_INLINE static unsigned skewed(unsigned word) { return word + word / kWarpSize; }

 private:
  NORMA_DEVICE int row_of(int element) const { return __umulhi(2 * element, reciprocal_); }
  NORMA_DEVICE int64_t offset(int element) const {
    return row_of(element) * row_stride_ + (element - row_of(element) * length_);
  }

  /// Whether a thread's single elements are all in one column. It then steps down that, since finding each element's
  /// place anew would take longer than moving it.
  NORMA_DEVICE bool has_columns() const { return row_of(kTileThreads) * length_ == kTileThreads; }

  template <class T>
  NORMA_DEVICE void read_column(const T* from) const {
    constexpr int kLoads = kTransposePolicy.single_bytes_in_column / sizeof(T);
    const int first = threadIdx.x, row = row_of(first), rows_apart = row_of(kTileThreads);
    const int64_t stride = rows_apart * row_stride_;
    int word = row * row_step_ + (first - row * length_) * column_step_, left = ceil_div(count_ - first, kTileThreads);
    from += offset(first);
    const auto load = [&](int /*index*/) {
      const float value = convert<float>(*from);
      from = keep_in_register(from + stride);
      return value;
    };
    const auto store = [&](float value) {
      reinterpret_cast<float*>(shared_memory())[skewed(word)] = value;
      word += rows_apart * row_step_;
      asm("" : "+r"(word));  // or else each multiple of the step takes a register
    };
#pragma unroll 1
    for (; left >= kLoads; left -= kLoads) {
      const auto values = make_pack<kLoads>(load);
      __syncwarp(__activemask());  // or else the compiler moves each load down to its store, and few are in flight
      each_element<kLoads>([&](int p) { store(values[p]); });
    }
#pragma unroll 1
    for (; left > 0; --left) store(load(0));
  }

  template <int V, class Visit>
  NORMA_DEVICE void each_place(int element, Visit visit) const {
    float* tile = reinterpret_cast<float*>(shared_memory());
    int column = element - row_of(element) * length_;
    int word = row_of(element) * row_step_ + column * column_step_;
    if (length_ % V == 0) return each_element<V>([&](int e) { visit(e, tile[skewed(word + e * column_step_)]); });
    each_element<V>([&](int e) {
      visit(e, tile[skewed(word)]);
      word += column_step_;
      if (++column == length_) column = 0, word += row_step_ - length_ * column_step_;
    });
  }

  int count_, length_, column_step_, row_step_;
  unsigned reciprocal_;
  int64_t row_stride_;
};

/// Calls visit(first element, elements in a pack) for side k.
template <class Visit>
NORMA_DEVICE void with_side(const Transpose& job, int k, int64_t offset, Visit visit) {
  const auto as = [&](auto type) {
    using T = decltype(type);
    if (job.in_packs[k])
      return visit(job.arrays[k].as<T>() + offset, std::integral_constant<int, kPackBytes / sizeof(T)>{});
    visit(job.arrays[k].as<T>() + offset, std::integral_constant<int, 1>{});
  };
  const DType dtype = job.arrays[k].dtype;
  dtype == DType::f32 ? as(float{}) : (dtype == DType::bf16 ? as(BF16{}) : as(F16{}));
}

__global__ void __launch_bounds__(kTileThreads) transpose_kernel(const __grid_constant__ Transpose job) {
  int64_t in = 0, out = 0;
  int across = 0, down = 0;  // the tile's size along the axes of the input and of the result
  unsigned rest = blockIdx.x;
#pragma unroll 1
  for (int axis = 0; axis < job.rank; ++axis) {
    const unsigned outer = axis + 1 == job.rank ? 0 : rest / job.counts[axis], step = rest - outer * job.counts[axis];
    rest = outer;
    in += step * job.strides[kIn][axis];
    out += step * job.strides[kOut][axis];
    if (axis >= 2) continue;
    const int k = axis ^ job.first_axis;
    const auto size = static_cast<int>(std::min<int64_t>(job.sizes[k] - int64_t{step} * job.tile[k], job.tile[k]));
    across = k == kIn ? size : across;
    down = k == kOut ? size : down;
  }
  const int pitch = across | 1;
  const TileSide source(down, across, job.row_strides[kIn], 1, pitch);
  wait_for_earlier_kernels();
  with_side(job, kIn, in, [&]<class T>(const T* from, auto width) { source.read<T, decltype(width)::value>(from); });
  const TileSide target(across, down, job.row_strides[kOut], pitch, 1);
  __syncthreads();
  with_side(job, kOut, out, [&]<class T>(T* to, auto width) { target.write<T, decltype(width)::value>(to); });
}

bool moves_in_packs(const Transpose& job, int k) {
  const int64_t width = kPackBytes / size_of(job.arrays[k].dtype);
  const auto whole = [&](int64_t count) { return count % width == 0; };
  const bool rows_are_packs = whole(job.sizes[k]) && whole(job.row_strides[k]);
  const bool tile_is_one_run =
      job.tile[k] == job.sizes[k] && job.row_strides[k] == job.sizes[k] && whole(job.sizes[0] * job.sizes[1]);
  for (int axis = 0; axis < job.rank; ++axis) {
    if (job.counts[axis] > 1 && !whole(job.strides[k][axis])) return false;
  }
  return are_aligned(kPackBytes, job.arrays[k].data) && (rows_are_packs || tile_is_one_run);
}

}  // namespace

bool map_transposed(const Queue& queue, const Map& map) {
  constexpr TransposePolicy policy = kTransposePolicy;
  if (map.op != MapOp::copy || map.count < policy.min_elements || !map.in[0].array) return false;
  const Operand* sides[2] = {&map.in[0], &map.out};
  int axes[2];
  for (const int k : {kIn, kOut}) {
    const auto& strides = sides[k]->strides;
    axes[k] = static_cast<int>(std::find(strides.begin(), strides.begin() + map.rank, 1) - strides.begin());
    if (axes[k] == map.rank || wide_dtype(sides[k]->array.dtype) != DType::f32) return false;
  }
  if (axes[kIn] == axes[kOut] || sides[kIn]->strides[axes[kOut]] == 0) return false;

  Transpose job{{sides[kIn]->array, sides[kOut]->array},
                {map.sizes[axes[kIn]], map.sizes[axes[kOut]]},
                {sides[kIn]->strides[axes[kOut]], sides[kOut]->strides[axes[kIn]]}};
  const int shorter = job.first_axis = job.sizes[kIn] <= job.sizes[kOut] ? kIn : kOut;
  const int64_t size = job.sizes[shorter];
  const bool is_odd = size % (kPackBytes / 2) != 0, is_whole = size <= (is_odd ? policy.whole_side : policy.side);
  job.tile[shorter] =
      is_whole ? static_cast<int>(size) : (is_odd && shorter == kOut ? policy.odd_result_side : policy.side);
  job.tile[1 - shorter] = static_cast<int>(
      std::min<int64_t>(job.sizes[1 - shorter], policy.tile_elements / job.tile[shorter] / kWarpSize * kWarpSize));
  if (job.tile[kIn] * job.tile[kOut] < policy.min_tile_elements) return false;

  int64_t blocks = 1;
  const auto add_axis = [&](int axis, int64_t tile) {
    for (const int k : {kIn, kOut}) job.strides[k][job.rank] = sides[k]->strides[axis] * tile;
    job.counts[job.rank++] = static_cast<unsigned>(ceil_div(map.sizes[axis], tile));
    blocks *= ceil_div(map.sizes[axis], tile);
  };
  for (const int k : {shorter, 1 - shorter}) add_axis(axes[k], job.tile[k]);
  for (int axis = 0; axis < map.rank; ++axis) {
    if (axis != axes[kIn] && axis != axes[kOut]) add_axis(axis, 1);
  }
  if (blocks > kMaxBlocks) return false;
  for (const int k : {kIn, kOut}) job.in_packs[k] = moves_in_packs(job, k);
  const auto shared_bytes = static_cast<int>(TileSide::skewed(job.tile[kOut] * (job.tile[kIn] | 1)) * sizeof(float));
  launch(queue, transpose_kernel, {blocks, kTileThreads, shared_bytes}, job);
  return true;
}

}  // namespace norma::gpu
