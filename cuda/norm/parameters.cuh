// Reads the parameters. While an SM streams x, each trip to memory takes microseconds, so a thread asks for
// all that it needs before it looks at any.
#pragma once

#include "core/backend/statistics.hpp"
#include "cuda/primitives/async_copy.cuh"

namespace norma::gpu {

/// Calls visit(P{}) with the type of the parameters, which the host has made In or its wide type.
template <class In, class Visit>
NORMA_DEVICE void with_parameter_type(const Norm& norm, Visit visit) {
  if (sizeof(In) == 2 && (norm.weight ? norm.weight : norm.bias).dtype != DType::f32) {
    visit(In{});
  } else {
    visit(Wide<In>{});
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

  template <bool WithBias>
  NORMA_DEVICE void load(const Norm& norm, int at = 0) {
    __builtin_assume(__isGlobal(first_weight + at) && __isGlobal(first_bias + at));
    if (norm.weight) weights = load_raw<P, V>(first_weight + at);
    if (WithBias && norm.bias) biases = load_raw<P, V>(first_bias + at);
  }
  /// For a pack that need not be aligned, of which only the elements in `valid` are read.
  template <bool WithBias>
  NORMA_DEVICE void gather(const Norm& norm, unsigned valid) {
    if (norm.weight) weights = gathered(first_weight, valid);
    if (WithBias && norm.bias) biases = gathered(first_bias, valid);
  }

  template <class Acc>
  NORMA_DEVICE void widen_into(Pack<Acc, V>& wide_weights, Pack<Acc, V>& wide_biases) const {
    wide_weights = widen<Acc, P, V>(weights);
    wide_biases = widen<Acc, P, V>(biases);
  }

 private:
  NORMA_DEVICE static Raw<P, V> gathered(const P* first, unsigned valid) {
    const auto element = [&](int e) { return (valid >> e & 1) != 0 ? first[e] : P{}; };
    if constexpr (kPaired<P, V>) {
      return make_pack<V / 2>([&](int i) { return element(2 * i).bits | unsigned{element(2 * i + 1).bits} << 16; });
    } else {
      return make_pack<V>(element);
    }
  }
};

template <class Acc>
struct Affine {
  Acc weight, bias;
};

/// The parameters of one channel or group.
template <class In, bool WithBias>
NORMA_DEVICE Affine<Wide<In>> parameters_at(const Norm& norm, int64_t index) {
  Pack<Wide<In>, 1> weight, bias;
  with_parameter_type<In>(norm, [&](auto type) {
    RawParameters<decltype(type), 1> raw;
    raw.start_at(norm, index);
    raw.template load<WithBias>(norm);
    raw.widen_into(weight, bias);
  });
  return {weight[0] + Wide<In>(norm.weight_offset), bias[0]};
}

/// A group's saved statistics, as they lie in memory.
template <class Acc, bool Centred>
struct RawStats {
  Acc fields[kMaxStatFields] = {};

  NORMA_DEVICE void load(const void* stats, int64_t row, const Norm& norm) {
    constexpr int kFields = Stats<Acc, Centred>::kUnmaskedFields;
    const Acc* saved = static_cast<const Acc*>(stats) + row * (Centred ? norm.stat_fields : kFields);
    each_element<kFields>([&](int i) { fields[i] = saved[i]; });
    if (Centred && norm.stat_fields > kFields) fields[kFields] = saved[kFields];
  }
  NORMA_DEVICE Stats<Acc, Centred> get(const Norm& norm) const { return Stats<Acc, Centred>::load(fields, 0, norm); }
};

}  // namespace norma::gpu
