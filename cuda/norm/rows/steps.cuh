// What both passes need for the steps around a norm.
#pragma once

#include "cuda/norm/formulas.cuh"

namespace norma::gpu {

/// Calls visit(Variant{}) with the one variant that a step is compiled in.
template <class In, class Visit>
auto with_step(Step step, Visit visit) {
  const auto with = [&]<Step Fused>() {
    constexpr Centre kCentre = Fused == Step::scaled_add ? Centre::mean : Centre::zero;
    constexpr Extras kExtras = Fused == Step::silu ? Extras::mask_or_silu : Extras::none;
    return visit(Variant<In, In, kCentre, kExtras, Saves::input, Form::plain, Fused>{});
  };
  if (step == Step::silu) return with.template operator()<Step::silu>();
  if (step == Step::gate) return with.template operator()<Step::gate>();
  if (step == Step::gate_first) return with.template operator()<Step::gate_first>();
  if (step == Step::rotary) return with.template operator()<Step::rotary>();
  return with.template operator()<Step::scaled_add>();
}

/// The cosines and sines for one pack in each half of a row.
template <class Acc, int V>
struct Rotation {
  Pack<Acc, V> cos, sin;

  NORMA_DEVICE static Rotation load(const Acc* cos, const Acc* sin) {
    return {load_raw<Acc, V>(cos), load_raw<Acc, V>(sin)};
  }

  /// The gradient of a rotation is the rotation in the other `direction`.
  NORMA_DEVICE void apply(Pack<Acc, V>& first, Pack<Acc, V>& second, Acc direction) const {
    each_element<V>([&](int e) {
      const Acc a = first[e], b = second[e], s = direction * sin[e];
      first[e] = fma(a, cos[e], -b * s);
      second[e] = fma(b, cos[e], a * s);
    });
  }
};

/// Calls visit(scales) with a pointer to the scales of a residual's branch, which are of x's type or of its wide type.
template <class In, class Visit>
NORMA_DEVICE void with_branch_scales(const Array& scales, Visit visit) {
  sizeof(In) == 2 && scales.dtype != DType::f32 ? visit(scales.as<const In>()) : visit(scales.as<const Wide<In>>());
}

}  // namespace norma::gpu
