// Rotary embeddings and SwiGLU. A thread takes one pack from each half of a row.
#include <climits>

#include "core/backend/math.hpp"
#include "core/backend/pairs.hpp"
#include "cuda/primitives/launch.cuh"
#include "cuda/primitives/pack.cuh"

namespace norma::gpu {
namespace {

template <class T>
__global__ void pairs_kernel(const __grid_constant__ Pairs job, unsigned count) {
  constexpr int V = kPackBytes / sizeof(T);
  const unsigned pack = blockIdx.x * blockDim.x + threadIdx.x, packs_in_half = job.pairs / V;
  const unsigned row = pack / packs_in_half, plane = row / unsigned(job.sizes[0]);
  const auto offset_in = [&](const StridedRows& rows) {
    return pack % packs_in_half * V + row % unsigned(job.sizes[0]) * rows.strides[0] +
           plane % unsigned(job.sizes[1]) * rows.strides[1] + plane / unsigned(job.sizes[1]) * rows.strides[2];
  };
  const T* x = job.x.values.as<T>() + offset_in(job.x);
  T* out = job.out.values.as<T>() + offset_in(job.out);
  wait_for_earlier_kernels();
  if (pack >= count) return;

  const auto a = load_pack<float, T, V>(x), b = load_pack<float, T, V>(x + job.pairs);
  if (job.op == PairOp::swiglu) {
    store_pack(out, make_pack<V>([&](int e) { return a[e] * math::sigmoid(a[e]) * b[e]; }));
  } else if (job.op == PairOp::swiglu_grad) {
    const auto dy = load_pack<float, T, V>(job.dy.values.as<T>() + offset_in(job.dy));
    const auto gate = make_pack<V>([&](int e) { return math::sigmoid(a[e]); });
    store_pack(out, make_pack<V>([&](int e) { return dy[e] * b[e] * math::silu_slope(a[e], gate[e]); }));
    store_pack(out + job.pairs, make_pack<V>([&](int e) { return dy[e] * (a[e] * gate[e]); }));
  } else {
    const auto cos = load_pack<float, float, V>(job.cos.values.as<float>() + offset_in(job.cos));
    const auto sin = load_pack<float, float, V>(job.sin.values.as<float>() + offset_in(job.sin));
    const float sign = job.op == PairOp::rotate ? 1 : -1;
    store_pack(out, make_pack<V>([&](int e) { return a[e] * cos[e] - b[e] * (sign * sin[e]); }));
    store_pack(out + job.pairs, make_pack<V>([&](int e) { return b[e] * cos[e] + a[e] * (sign * sin[e]); }));
  }
}

}  // namespace

bool pairs(Queue& queue, const Pairs& job) {
  const DType dtype = job.x.values.dtype;
  const int width = kPackBytes / size_of(dtype);
  const int64_t count = job.sizes[0] * job.sizes[1] * job.sizes[2] * job.pairs / width;
  if (dtype == DType::f64 || job.pairs % width != 0 || count > INT_MAX) return false;
  for (const StridedRows& rows : {job.x, job.out, job.cos, job.sin, job.dy}) {
    const int64_t strides = rows.strides[0] | rows.strides[1] | rows.strides[2];
    if (!are_aligned(kPackBytes, rows.values.data, strides * size_of(rows.values.dtype))) return false;
  }
  const auto kernel =
      dtype == DType::f32 ? pairs_kernel<float> : (dtype == DType::f16 ? pairs_kernel<F16> : pairs_kernel<BF16>);
  launch(queue, kernel, grid_for(count), job, static_cast<unsigned>(count));
  return true;
}

}  // namespace norma::gpu
