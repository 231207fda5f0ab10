// The compiled variants of the persistent row kernels, and the choice among them.
#pragma once

#include "cuda/norm/rows/persistent_backward.cuh"

namespace norma::gpu {

/// The kernel of the form `any` takes the rare variants, whose rows the planner has made unaligned.
template <class In, class Out, Centre Around, Saves Saving>
NormKernel<NormBackward, RowPlan> persistent_kernel_in(Form form) {
  if constexpr (!std::is_same_v<In, double>) {
    if (form == Form::plain) return backward_persistent<Variant<In, Out, Around, Extras::none, Saving, Form::plain>>;
    if constexpr (std::is_same_v<In, Out> && Saving == Saves::input) {
      if (form == Form::unaligned)
        return backward_persistent<Variant<In, In, Around, Extras::none, Saving, Form::unaligned>>;
      if (form == Form::aligned)
        return backward_persistent<Variant<In, In, Around, Extras::none, Saving, Form::aligned>>;
    }
  }
  return backward_persistent<Variant<In, Out, Around, Extras::none, Saving>>;
}

template <class In, class Out>
NormKernel<NormBackward, RowPlan> PersistentKernels<In, Out>::find(const NormBackward& job, const RowPlan& plan) {
  using Kernel = NormKernel<NormBackward, RowPlan>;
  if constexpr (std::is_same_v<In, Out>) {
    if constexpr (!std::is_same_v<In, double>) {
      if (plan.step != Step::none)
        return with_step<In>(plan.step, [](auto variant) -> Kernel { return backward_persistent<decltype(variant)>; });
    }
    if (job.silu) return backward_persistent<Variant<In, In, Centre::mean, Extras::mask_or_silu>>;
  }
  if (job.from_output) {
    return job.centred ? persistent_kernel_in<In, Out, Centre::mean, Saves::output>(plan.form())
                       : persistent_kernel_in<In, Out, Centre::zero, Saves::output>(plan.form());
  }
  return job.centred ? persistent_kernel_in<In, Out, Centre::mean, Saves::input>(plan.form())
                     : persistent_kernel_in<In, Out, Centre::zero, Saves::input>(plan.form());
}

}  // namespace norma::gpu
