// Element-wise work on f32, f16 or bf16 inputs of one dtype, with a kernel for each op. A sum may mix two.
#include <cfloat>

#include "cuda/ops/map.cuh"

namespace norma::gpu {
namespace {

/// The ops that meet odd widths, in broadcasts and in copies of views.
constexpr bool has_gathered_kernel(MapOp op) {
  return op == MapOp::copy || op == MapOp::add || op == MapOp::subtract || op == MapOp::multiply || op == MapOp::divide;
}

/// An exact pow is bound by arithmetic. Through the GPU's logarithm, the error is under a twentieth of a 16-bit step.
template <MapOp Op, class Out>
NORMA_DEVICE float evaluate_for(float a, float b, float c) {
  if constexpr (Op == MapOp::pow && sizeof(Out) == 2) {
    if (b != 2 && std::abs(b) <= 32 && a >= FLT_MIN && a <= FLT_MAX) return exp2f(b * __log2f(a));
  }
  return evaluate<Op>(a, b, c);
}

/// An input's pack before its conversion, which would wait for the load. Where one value stands for the whole pack,
/// that is in `single`.
template <class T, int V>
struct Input {
  Raw<T, V> pack;
  T single;

  NORMA_DEVICE static bool repeats(const Operand& operand) { return operand.strides[0] == 0; }

  NORMA_DEVICE static Input load(const Operand& operand, int64_t at) {
    Input input = {};
    if (operand.array && repeats(operand)) input.single = operand.array.as<T>()[at];
    if (operand.array && !repeats(operand)) input.pack = load_raw<T, V>(operand.array.as<T>() + at);
    return input;
  }

  NORMA_DEVICE Pack<float, V> values(const Operand& operand) const {
    if (operand.array && !repeats(operand)) return widen<float, T, V>(pack);
    const float value = operand.array ? convert<float>(single) : convert<float>(operand.value);
    return make_pack<V>([&](int) { return value; });
  }
};

template <MapOp Op, class In, class Out, int V, class Later = In>
struct TypedMap {
  static constexpr int kWidth = V, kPacks = 2;
  using First = Input<std::conditional_t<Op == MapOp::where, Bool, In>, V>;
  struct Loaded {
    First a;
    Input<Later, V> b, c;
  };

  NORMA_DEVICE static Loaded load(const MapRange& range, const Offsets& at) {
    const Map& job = range.job;
    Loaded in = {First::load(job.in[0], at.in[0])};
    if constexpr (traits_of(Op).inputs > 1) in.b = Input<Later, V>::load(job.in[1], at.in[1]);
    if constexpr (traits_of(Op).inputs > 2) in.c = Input<Later, V>::load(job.in[2], at.in[2]);
    return in;
  }

  NORMA_DEVICE static void store(const MapRange& range, const Offsets& at, const Loaded& in) {
    const Map& job = range.job;
    const auto a = in.a.values(job.in[0]), b = in.b.values(job.in[1]), c = in.c.values(job.in[2]);
    store_pack(job.out.array.as<Out>() + at.out,
               make_pack<V>([&](int e) { return evaluate_for<Op, Out>(a[e], b[e], c[e]); }));
  }
};

/// For a dense result whose rows are not whole packs, or inputs that are strided or misaligned. Dense inputs still move
/// in packs, and the others are gathered. A pack may run into the next row, but not past it.
template <MapOp Op, class T, int V>
struct GatheredMap {
  static constexpr int kWidth = V, kPacks = 2;
  struct Loaded {
    Raw<T, V> packs[2];
    T gathered[2][V];
  };

  NORMA_DEVICE static Loaded load(const MapRange& range, const Offsets& at) {
    Loaded in = {};
    each_element<traits_of(Op).inputs>([&](int k) {
      if (range.dense[k]) in.packs[k] = load_raw<T, V>(range.job.in[k].array.as<T>() + at.out);
    });
    const int64_t left_in_row = range.job.sizes[0] - at.column;
    each_element<traits_of(Op).inputs>([&](int k) {
      const Operand& operand = range.job.in[k];
      if (range.dense[k] || !operand.array) return;
      const T* values = operand.array.as<T>() + at.in[k];
      if (left_in_row >= V && operand.strides[0] == 1) {
        return each_element<V>([&](int e) { in.gathered[k][e] = values[e]; });
      }
      const T* next_row = left_in_row >= V ? values : operand.array.as<T>() + locate(range, at.out + left_in_row).in[k];
      each_element<V>([&](int e) {
        if (e == left_in_row) values = next_row;
        in.gathered[k][e] = *values;
        values += operand.strides[0];
      });
    });
    return in;
  }

  NORMA_DEVICE static void store(const MapRange& range, const Offsets& at, const Loaded& in) {
    const auto values = [&](int k) {
      const Operand& operand = range.job.in[k];
      if (range.dense[k]) return widen<float, T, V>(in.packs[k]);
      if (operand.array) return make_pack<V>([&](int e) { return convert<float>(in.gathered[k][e]); });
      return make_pack<V>([&](int) { return convert<float>(operand.value); });
    };
    const auto a = values(0), b = values(1);
    store_pack(range.job.out.array.as<T>() + at.out,
               make_pack<V>([&](int e) { return evaluate<Op>(a[e], b[e], 0.0F); }));
  }
};

template <MapOp Op, class In, class Out, class Later = In>
int64_t map_as(const Queue& queue, const Map& job) {
  constexpr int kWidth = 16 / std::max(sizeof(In), sizeof(Out));
  int64_t count = elements_in_packs(job, kWidth);
  if (count > 0) launch_map<TypedMap<Op, In, Out, kWidth, Later>>(queue, job, 0, count);
  if constexpr (has_gathered_kernel(Op) && std::is_same_v<In, Out> && std::is_same_v<In, Later>) {
    if (count > 0 || job.sizes[0] < kWidth || !is_dense(job, job.out)) return count;
    count = whole_packs(job.count, kWidth);
    if (count > 0) launch_map<GatheredMap<Op, In, kWidth>>(queue, job, 0, count);
  }
  return count;
}

template <MapOp Op, class In>
int64_t map_from_type(const Queue& queue, const Map& job, DType in) {
  const DType out = job.out.array.dtype;
  if constexpr (traits_of(Op).gives_boolean) {
    return out == DType::boolean ? map_as<Op, In, Bool>(queue, job) : 0;
  } else {
    if (out == in) return map_as<Op, In, In>(queue, job);
    if constexpr (Op == MapOp::copy) {
      if (out == DType::f32) return map_as<Op, In, float>(queue, job);
      if (out == DType::bf16) return map_as<Op, In, BF16>(queue, job);
      if (out == DType::f16) return map_as<Op, In, F16>(queue, job);
    }
    return 0;
  }
}

/// Under Autocast, a 16-bit product meets an f32 residual or bias.
template <class Half>
int64_t add_mixed(const Queue& queue, Map job, DType half) {
  if (job.in[0].array.dtype == DType::f32) std::swap(job.in[0], job.in[1]);
  if (job.in[0].array.dtype != half || job.in[1].array.dtype != DType::f32) return 0;
  if (job.out.array.dtype == DType::f32) return map_as<MapOp::add, Half, float, float>(queue, job);
  return job.out.array.dtype == half ? map_as<MapOp::add, Half, Half, float>(queue, job) : 0;
}

}  // namespace

int64_t map_typed(const Queue& queue, const Map& job) {
  const bool selects = job.op == MapOp::where;
  if (selects && job.in[0].array.dtype != DType::boolean) return 0;
  std::optional<DType> common;
  for (const Operand& operand : std::span(job.in).subspan(selects ? 1 : 0)) {
    if (!operand.array) continue;
    if (common && common != operand.array.dtype) {
      if (job.op != MapOp::add) return 0;
      return add_mixed<BF16>(queue, job, DType::bf16) + add_mixed<F16>(queue, job, DType::f16);  // one of them at most
    }
    common = operand.array.dtype;
  }
  const DType in = common.value_or(job.out.array.dtype);
  int64_t done = 0;
  with_op<float>(job.op, [&](auto op) {
    if (in == DType::f32) done = map_from_type<decltype(op)::value, float>(queue, job, in);
    if (in == DType::bf16) done = map_from_type<decltype(op)::value, BF16>(queue, job, in);
    if (in == DType::f16) done = map_from_type<decltype(op)::value, F16>(queue, job, in);
  });
  return done;
}

}  // namespace norma::gpu
