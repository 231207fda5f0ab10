// What both passes need for the steps around a norm.
#pragma once

#include "cuda/norm/formulas.cuh"
#include "cuda/norm/rows/tensors.cuh"

namespace norma::gpu {

/// The branch has y's type.
template <class In, class Out>
using ScaledAdd = Variant<In, Out, Centre::mean, Extras::none, Saves::input, Form::plain, Step::scaled_add>;

/// Calls visit(Variant{}) with the one variant that a step is compiled in.
template <class In, class Visit>
auto with_step(Step step, Visit visit) {
  const auto with = [&]<Step Fused>() {
    constexpr Extras kExtras = Fused == Step::silu ? Extras::mask_or_silu : Extras::none;
    return visit(Variant<In, In, Centre::zero, kExtras, Saves::input, Form::plain, Fused>{});
  };
  if (step == Step::silu) return with.template operator()<Step::silu>();
  if (step == Step::gate) return with.template operator()<Step::gate>();
  if (step == Step::gate_first) return with.template operator()<Step::gate_first>();
  if (step == Step::rotary) return with.template operator()<Step::rotary>();
  return visit(ScaledAdd<In, In>{});
}

/// x·silu(gate).
template <class Acc, int V>
NORMA_DEVICE Pack<Acc, V> gated(const Pack<Acc, V>& x, const Pack<Acc, V>& gate) {
  return make_pack<V>([&](int e) { return x[e] * (gate[e] * quick_sigmoid(gate[e])); });
}

/// The cosines and sines for one pack in each half of a row.
template <class Acc, int V>
struct Rotation {
  Pack<Acc, V> cos, sin;

  NORMA_DEVICE static Rotation of(const RowTensors& tensors, int64_t row, int column) {
    return {load_raw<Acc, V>(tensors.cos.strided_row<Acc>(row) + column),
            load_raw<Acc, V>(tensors.sin.strided_row<Acc>(row) + column)};
  }

  /// One half of the result. The `sign` is -1 for the first half and 1 for the second, and the opposite in a gradient.
  NORMA_DEVICE Pack<Acc, V> turned(const Pack<Acc, V>& own, const Pack<Acc, V>& other, Acc sign) const {
    return make_pack<V>([&](int e) { return fma(own[e], cos[e], other[e] * (sign * sin[e])); });
  }
};

/// A pack of the scales of a residual's branch, which are of x's type or of its wide type.
template <class In, int V = kPackBytes / sizeof(In)>
NORMA_DEVICE Pack<Wide<In>, V> branch_scales_at(const RowTensors& tensors, int64_t index) {
  const Array& scales = tensors.branch_scale;
  if (sizeof(In) == 2 && scales.dtype != DType::f32) return load_pack<Wide<In>, In, V>(scales.as<In>() + index);
  return load_pack<Wide<In>, Wide<In>, V>(scales.as<Wide<In>>() + index);
}

}  // namespace norma::gpu
