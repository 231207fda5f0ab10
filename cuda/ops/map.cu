// Element-wise work of any op and dtypes, which are chosen at run time, once for each pack.
#include "cuda/ops/map.cuh"

namespace norma::gpu {
namespace {

template <class A, int V>
struct AnyMap {
  static constexpr int kWidth = V, kPacks = 1;
  using Loaded = Pack<Pack<A, V>, 3>;

  NORMA_DEVICE static Loaded load(const MapRange& range, const Offsets& at) {
    return make_pack<3>([&](int k) {
      const Operand& operand = range.job.in[k];
      if (!operand.array || (V > 1 && operand.strides[0] == 0)) {
        const A value = operand.array ? operand.array.load<A>(at.in[k]) : convert<A>(operand.value);
        return make_pack<V>([&](int) { return value; });
      }
      return with_type(operand.array.dtype, [&](auto type) {
        return load_pack<A, decltype(type), V>(operand.array.as<decltype(type)>() + at.in[k]);
      });
    });
  }

  NORMA_DEVICE static void store(const MapRange& range, const Offsets& at, const Loaded& in) {
    const Map& job = range.job;
    Pack<A, V> result;
    with_op<A>(job.op, [&](auto op) {
      result = make_pack<V>([&](int e) { return evaluate<decltype(op)::value>(in[0][e], in[1][e], in[2][e]); });
    });
    with_type(job.out.array.dtype, [&](auto type) { store_pack(job.out.array.as<decltype(type)>() + at.out, result); });
  }
};

bool moves_in_packs(const Map& job, const Operand& operand, int width) {
  if (!operand.array || (operand.strides[0] == 0 && &operand != &job.out)) return true;
  const int bytes = std::min(16, width * size_of(operand.array.dtype));
  const auto is_aligned = [&](int64_t stride) { return stride * size_of(operand.array.dtype) % bytes == 0; };
  return operand.strides[0] == 1 && are_aligned(bytes, operand.array.data) &&
         std::all_of(operand.strides.begin() + 1, operand.strides.begin() + job.rank, is_aligned);
}

template <class A, int V>
void map_from(const Queue& queue, const Map& job, int64_t first) {
  if (first == 0) {
    first = elements_in_packs(job, V);
    if (first > 0) launch_map<AnyMap<A, V>>(queue, job, 0, first);
  }
  if (first < job.count) launch_map<AnyMap<A, 1>>(queue, job, first, job.count);
}

}  // namespace

int64_t elements_in_packs(const Map& job, int width) {
  const auto fits = [&](const Operand& operand) { return moves_in_packs(job, operand, width); };
  const bool packs =
      (job.rank == 1 || job.sizes[0] % width == 0) && fits(job.out) && std::all_of(job.in.begin(), job.in.end(), fits);
  return packs ? whole_packs(job.count, width) : 0;
}

void map(Queue& queue, const Map& job) {
  if (job.compute == DType::f64) return map_from<double, 2>(queue, job, 0);
  if (job.compute == DType::i64) return map_from<int64_t, 4>(queue, job, 0);
  if (map_transposed(queue, job)) return;
  map_from<float, 4>(queue, job, map_typed(queue, job));
}

}  // namespace norma::gpu
