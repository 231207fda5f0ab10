// The compiled variants of the persistent row kernels, and the choice among them.
#pragma once

#include "cuda/norm/rows/persistent_backward.cuh"
#include "cuda/norm/rows/persistent_forward.cuh"

namespace norma::gpu {

template <class Job, class Plain, Step Fused = Step::none>
NormKernel<Job, RowPlan> persistent_kernel() {
  if constexpr (std::is_same_v<Job, NormForward>) {
    return forward_persistent<PersistentVariant<Plain, Fused>>;
  } else {
    return backward_persistent<PersistentVariant<Plain, Fused>>;
  }
}

/// The planner gives the rare variants the form `any`.
template <class Job, class In, class Out, Centre Around, Saves Saving>
NormKernel<Job, RowPlan> persistent_kernel_in(Form form) {
  if constexpr (!std::is_same_v<In, double>) {
    if constexpr (std::is_same_v<Job, NormBackward>) {
      if (form == Form::plain)
        return persistent_kernel<Job, Variant<In, Out, Around, Extras::none, Saving, Form::plain>>();
    }
    if constexpr (std::is_same_v<In, Out> && Saving == Saves::input) {
      if (form != Form::any)
        return persistent_kernel<Job, Variant<In, In, Around, Extras::none, Saving, Form::aligned>>();
    }
  }
  return persistent_kernel<Job, Variant<In, Out, Around, Extras::none, Saving>>();
}

template <class In, class Job, class Out>
NormKernel<Job, RowPlan> PersistentKernels<In, Job, Out>::find(const Job& job, const RowPlan& plan) {
  if constexpr (std::is_same_v<In, Out> && !std::is_same_v<In, double>) {
    using RmsNorm = Variant<In, In, Centre::zero, Extras::none, Saves::input, Form::plain>;
    using WithSilu = Variant<In, In, Centre::zero, Extras::mask_or_silu, Saves::input, Form::plain>;
    using LayerNorm = Variant<In, In, Centre::mean, Extras::none, Saves::input, Form::plain>;
    const Step step = plan.persistent.step;
    if (step == Step::silu) return persistent_kernel<Job, WithSilu, Step::silu>();
    if (step == Step::gate) return persistent_kernel<Job, RmsNorm, Step::gate>();
    if (step == Step::gate_first) return persistent_kernel<Job, RmsNorm, Step::gate_first>();
    if (step == Step::rotary) return persistent_kernel<Job, RmsNorm, Step::rotary>();
    if (step == Step::scaled_add) return persistent_kernel<Job, LayerNorm, Step::scaled_add>();
  }
  if constexpr (std::is_same_v<In, Out>) {
    if (job.silu) return persistent_kernel<Job, Variant<In, In, Centre::mean, Extras::mask_or_silu>>();
  }
  if constexpr (std::is_same_v<Job, NormBackward>) {
    if (job.from_output) {
      return job.centred ? persistent_kernel_in<Job, In, Out, Centre::mean, Saves::output>(plan.form())
                         : persistent_kernel_in<Job, In, Out, Centre::zero, Saves::output>(plan.form());
    }
  }
  return job.centred ? persistent_kernel_in<Job, In, Out, Centre::mean, Saves::input>(plan.form())
                     : persistent_kernel_in<Job, In, Out, Centre::zero, Saves::input>(plan.form());
}

}  // namespace norma::gpu
