// One kernel for every element-wise operation. The op and the dtypes are chosen at run time, once for each pack.
#include "cuda/runtime/pack.cuh"

namespace norma::gpu {
namespace {

template <class A, int V>
NORMA_DEVICE Pack<A, V> load_operand(const Operand& operand, int64_t offset) {
  if (!operand.array || (V > 1 && operand.strides[0] == 0)) {
    const A value = operand.array ? operand.array.load<A>(offset) : convert<A>(operand.value);
    return make_pack<V>([&](int) { return value; });
  }
  return with_type(operand.array.dtype, [&](auto type) {
    return load_pack<A, decltype(type), V>(operand.array.as<decltype(type)>() + offset);
  });
}

template <class A, int V>
__global__ void __launch_bounds__(256) map_kernel(const __grid_constant__ Map job, int64_t first, int64_t last) {
  wait_for_earlier_kernels();
  for (int64_t index = first + global_thread() * V; index < last; index += global_threads() * V) {
    int64_t out = 0, a = 0, b = 0, c = 0;
    const auto advance = [&](int axis, int64_t steps) {
      out += steps * job.out.strides[axis];
      a += steps * job.in[0].strides[axis];
      b += steps * job.in[1].strides[axis];
      c += steps * job.in[2].strides[axis];
    };
    int64_t rest = index;
#pragma unroll 1
    for (int axis = 0; axis + 1 < job.rank; rest /= job.sizes[axis++]) advance(axis, rest % job.sizes[axis]);
    advance(job.rank - 1, rest);

    const auto x = load_operand<A, V>(job.in[0], a);
    const auto y = load_operand<A, V>(job.in[1], b);
    const auto z = load_operand<A, V>(job.in[2], c);
    Pack<A, V> result;
    with_op<A>(job.op, [&](auto op) {
      result = make_pack<V>([&](int e) { return evaluate<decltype(op)::value>(x[e], y[e], z[e]); });
    });
    with_type(job.out.array.dtype, [&](auto type) { store_pack(job.out.array.as<decltype(type)>() + out, result); });
  }
}

bool moves_in_packs(const Map& job, const Operand& operand, int width) {
  if (!operand.array || (operand.strides[0] == 0 && &operand != &job.out)) return true;
  const int bytes = std::min(16, width * size_of(operand.array.dtype));
  const auto is_aligned = [&](int64_t stride) { return stride * size_of(operand.array.dtype) % bytes == 0; };
  return operand.strides[0] == 1 && reinterpret_cast<std::uintptr_t>(operand.array.data) % bytes == 0 &&
         std::all_of(operand.strides.begin() + 1, operand.strides.begin() + job.rank, is_aligned);
}

template <class A, int V>
void map_in_packs(const Queue& queue, const Map& job) {
  const auto fits = [&](const Operand& operand) { return moves_in_packs(job, operand, V); };
  const bool packs =
      (job.rank == 1 || job.sizes[0] % V == 0) && fits(job.out) && std::all_of(job.in.begin(), job.in.end(), fits);
  // A short tensor with a tail is not worth a second launch.
  const int64_t body = packs && (job.count % V == 0 || job.count > (1 << 16)) ? job.count / V * V : 0;
  if (body > 0) launch(queue, map_kernel<A, V>, grid_for(body / V), job, 0, body);
  if (body < job.count) launch(queue, map_kernel<A, 1>, grid_for(job.count - body), job, body, job.count);
}

}  // namespace

void map(Queue& queue, const Map& job) {
  if (job.compute == DType::f64) return map_in_packs<double, 2>(queue, job);
  if (job.compute == DType::i64) return map_in_packs<int64_t, 4>(queue, job);
  size_of(job.out.array.dtype) > 2 ? map_in_packs<float, 4>(queue, job) : map_in_packs<float, 8>(queue, job);
}

}  // namespace norma::gpu
