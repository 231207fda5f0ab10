// The compiled variants of the persistent row kernels, and the choice among them.
#pragma once

#include "cuda/norm/rows/persistent_backward.cuh"

namespace norma::gpu {

template <class Config>
NormKernel<NormBackward, RowPlan> plain_persistent_kernel(const RowPlan& plan) {
  constexpr PersistentKind kKind = persistent_kind<Config>();
  constexpr int kKept = packs_in_registers(kKind, true);
  constexpr bool kAlways = kKept == packs_in_registers(kKind, false);
  return plan.persistent.keeps ? backward_persistent<Config, (kKept > 0)> : backward_persistent<Config, kAlways>;
}

/// The kernel of the form `any` takes the rare variants, whose rows the planner has made unaligned.
template <class In, class Out, Centre Around, Saves Saving>
NormKernel<NormBackward, RowPlan> persistent_kernel(const RowPlan& plan) {
  if constexpr (!std::is_same_v<In, Out>) {
    if (plan.step == Step::add)
      return plain_persistent_kernel<Variant<In, Out, Around, Extras::none, Saving, Form::plain, Step::add>>(plan);
    if (plan.step == Step::scaled_add) return plain_persistent_kernel<ScaledAdd<In, Out>>(plan);
  }
  if constexpr (!std::is_same_v<In, double>) {
    if (plan.form == Form::plain)
      return plain_persistent_kernel<Variant<In, Out, Around, Extras::none, Saving, Form::plain>>(plan);
    if constexpr (std::is_same_v<In, Out> && Saving == Saves::input) {
      if (plan.form == Form::unaligned)
        return backward_persistent<Variant<In, In, Around, Extras::none, Saving, Form::unaligned>>;
      if (plan.form == Form::aligned)
        return backward_persistent<Variant<In, In, Around, Extras::none, Saving, Form::aligned>>;
    }
  }
  return backward_persistent<Variant<In, Out, Around, Extras::none, Saving>>;
}

template <class In, class Out>
NormKernel<NormBackward, RowPlan> PersistentKernels<In, Out>::find(const NormBackward& job, const RowPlan& plan) {
  if constexpr (std::is_same_v<In, Out>) {
    if constexpr (!std::is_same_v<In, double>) {
      using ThroughGelu = Variant<In, In, Centre::mean, Extras::none, Saves::input, Form::plain, Step::gelu>;
      if (plan.step == Step::gelu) return plain_persistent_kernel<ThroughGelu>(plan);
      if (plan.step != Step::none)
        return with_step<In>(plan.step, [&](auto variant) { return plain_persistent_kernel<decltype(variant)>(plan); });
    }
    if (job.silu) return backward_persistent<Variant<In, In, Centre::mean, Extras::mask_or_silu>>;
  }
  if (job.from_output) {
    return job.centred ? persistent_kernel<In, Out, Centre::mean, Saves::output>(plan)
                       : persistent_kernel<In, Out, Centre::zero, Saves::output>(plan);
  }
  return job.centred ? persistent_kernel<In, Out, Centre::mean, Saves::input>(plan)
                     : persistent_kernel<In, Out, Centre::zero, Saves::input>(plan);
}

}  // namespace norma::gpu
