// Reads the parameters. While a processor streams x, each trip to memory takes microseconds, so a thread asks for
// all that it needs before it looks at any.
#pragma once

#include "core/backend/statistics.hpp"
#include "cuda/primitives/pack.cuh"

namespace norma::gpu {

/// Calls visit(P{}) with the type of the parameters, which the launch has made X or X's wide type.
template <class X, class Visit>
NORMA_DEVICE void with_parameter_type(const Norm& norm, Visit visit) {
  if (sizeof(X) == 2 && (norm.weight ? norm.weight : norm.bias).dtype != DType::f32) {
    visit(X{});
  } else {
    visit(Wide<X>{});
  }
}

/// The weights and biases of a pack, as they lie in memory.
template <class P, int V>
struct RawParameters {
  Raw<P, V> weights = narrow<P>(make_pack<V>([](int) { return Wide<P>{1}; }));
  Raw<P, V> biases = {};
  const P *first_weight = nullptr, *first_bias = nullptr;

  NORMA_DEVICE void start_at(const Norm& norm, int64_t first) {
    first_weight = keep_in_register(norm.weight.as<P>() + first);
    first_bias = keep_in_register(norm.bias.as<P>() + first);
  }

  /// If the pack is not known to be aligned, only the elements in `valid` are read.
  template <bool WithBias>
  NORMA_DEVICE void load(const Norm& norm, int at = 0, bool aligned = true, unsigned valid = kAll<V>) {
    if (norm.weight) weights = read(first_weight + at, aligned, valid);
    if (WithBias && norm.bias) biases = read(first_bias + at, aligned, valid);
  }

  template <class A>
  NORMA_DEVICE void widen_into(Pack<A, V>& wide_weights, Pack<A, V>& wide_biases) const {
    wide_weights = widen<A, P, V>(weights);
    wide_biases = widen<A, P, V>(biases);
  }

 private:
  NORMA_DEVICE static Raw<P, V> read(const P* first, bool aligned, unsigned valid) {
    if (aligned) return load_raw<P, V>(first);
    const auto element = [&](int e) { return (valid >> e & 1) != 0 ? first[e] : P{}; };
    if constexpr (kPaired<P, V>) {
      return make_pack<V / 2>([&](int i) { return element(2 * i).bits | unsigned{element(2 * i + 1).bits} << 16; });
    } else {
      return make_pack<V>(element);
    }
  }
};

/// The weight and the bias of one channel or group.
template <class X, bool WithBias>
NORMA_DEVICE Pair<Wide<X>> parameters_at(const Norm& norm, int64_t index) {
  Pack<Wide<X>, 1> weight, bias;
  with_parameter_type<X>(norm, [&](auto type) {
    RawParameters<decltype(type), 1> raw;
    raw.start_at(norm, index);
    raw.template load<WithBias>(norm);
    raw.widen_into(weight, bias);
  });
  return {weight[0] + Wide<X>(norm.weight_offset), bias[0]};
}

/// A group's saved statistics, as they lie in memory.
template <class A, bool Centred>
struct RawStats {
  A fields[4] = {};

  NORMA_DEVICE void load(const void* stats, int64_t row, const Norm& norm) {
    constexpr int kFields = Stats<A, Centred>::kUnmaskedFields;
    const A* saved = static_cast<const A*>(stats) + row * (Centred ? norm.stat_fields : kFields);
    each_element<kFields>([&](int i) { fields[i] = saved[i]; });
    if (Centred && norm.stat_fields > kFields) fields[kFields] = saved[kFields];
  }
  NORMA_DEVICE Stats<A, Centred> get(const Norm& norm) const { return Stats<A, Centred>::load(fields, 0, norm); }
};

}  // namespace norma::gpu
