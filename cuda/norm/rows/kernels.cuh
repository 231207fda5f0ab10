// The compiled variants of the row kernels with short-lived blocks, and the choice among them.
#pragma once

#include "cuda/norm/rows/backward.cuh"
#include "cuda/norm/rows/forward.cuh"
#include "cuda/norm/rows/in_registers.cuh"
#include "cuda/norm/rows/small_backward.cuh"

namespace norma::gpu {

/// Calls visit(P{}) with the type of the parameters, as with_parameter_type() does in a kernel.
template <class In, class Visit>
NormKernel<NormForward, RowPlan> for_parameters(const Norm& norm, Visit visit) {
  return (norm.weight ? norm.weight : norm.bias).dtype == dtype_of<Wide<In>>() ? visit(Wide<In>{}) : visit(In{});
}

template <class Config, bool PerElement>
NormKernel<NormForward, RowPlan> kernel_in_registers(const Norm& norm, const RowPlan& plan) {
  return for_parameters<typename Config::In>(norm, [&]<class P>(P /*type*/) {
    if constexpr (Config::kStep != Step::none) {
      return forward_in_registers<Config, P, true, usual_packs_with(Config::kStep)>;
    } else {
      if (plan.packs_per_thread == 1) return forward_in_registers<Config, P, PerElement, 1>;
      if (plan.packs_per_thread == 2) return forward_in_registers<Config, P, PerElement, 2>;
      if (plan.packs_per_thread == kUsualPacks) return forward_in_registers<Config, P, PerElement, kUsualPacks>;
      return forward_in_registers<Config, P, PerElement, kMostPacks>;
    }
  });
}

template <class Job, class In, class Out, Centre Around, Extras With, Form Rows>
NormKernel<Job, RowPlan> row_kernel(const Job& job, const RowPlan& plan) {
  using Config = Variant<In, Out, Around, With, Saves::input, Rows>;
  if constexpr (kIsBackward<Job>) {
    if constexpr (Rows == Form::plain && std::is_same_v<In, Out>) {
      if (plan.parameters.sums_by_column)
        return plan.parameters.per_element ? small_backward<Config, true> : small_backward<Config, false>;
    }
    return backward_rows<Config>;
  } else if constexpr (Rows == Form::plain) {
    return plan.parameters.per_element ? kernel_in_registers<Config, With == Extras::none>(job, plan)
                                       : kernel_in_registers<Config, false>(job, plan);
  } else {
    if (!plan.parameters.per_element) return forward_rows<Config, void>;
    using PerElement = Variant<In, Out, Around, With, Saves::input, Rows == Form::any ? Form::by_element : Rows>;
    return for_parameters<In>(job, []<class P>(P /*type*/) { return forward_rows<PerElement, P>; });
  }
}

/// Rare variants have fewer forms, to keep the build short.
template <class Job, class In, class Out, Centre Around>
NormKernel<Job, RowPlan> row_kernel_in_form(const Job& job, const RowPlan& plan) {
  if constexpr (!std::is_same_v<In, double>) {
    if (plan.form == Form::plain) return row_kernel<Job, In, Out, Around, Extras::none, Form::plain>(job, plan);
    if constexpr (std::is_same_v<In, Out>) {
      if (plan.form == Form::scalar) return row_kernel<Job, In, In, Around, Extras::none, Form::scalar>(job, plan);
      if (plan.form == Form::aligned) return row_kernel<Job, In, In, Around, Extras::none, Form::aligned>(job, plan);
    }
  }
  return row_kernel<Job, In, Out, Around, Extras::none, Form::any>(job, plan);
}

template <class Job, class In, class Out>
NormKernel<Job, RowPlan> RowKernels<Job, In, Out>::find(const Job& job, const RowPlan& plan) {
  if constexpr (std::is_same_v<In, Out>) {
    if constexpr (!std::is_same_v<In, double>) {
      if constexpr (!kIsBackward<Job>) {
        const auto with_variant = [&](auto variant) { return kernel_in_registers<decltype(variant), true>(job, plan); };
        if constexpr (sizeof(In) == 2) {
          using Rounding = Variant<In, In, Centre::zero, Extras::none, Saves::input, Form::plain, Step::round>;
          if (plan.step == Step::round) return with_variant(Rounding{});
        }
        if (plan.step != Step::none) return with_step<In>(plan.step, with_variant);
        if (job.silu && plan.form == Form::plain)
          return row_kernel<Job, In, In, Centre::mean, Extras::mask_or_silu, Form::plain>(job, plan);
      }
      if (job.has_mask_or_silu() && !plan.tiling.unaligned && plan.async_copies)
        return row_kernel<Job, In, In, Centre::mean, Extras::mask_or_silu, Form::aligned>(job, plan);
    }
    if (job.has_mask_or_silu())
      return row_kernel<Job, In, In, Centre::mean, Extras::mask_or_silu, Form::any>(job, plan);
  } else if constexpr (!kIsBackward<Job>) {
    if (plan.step == Step::scaled_add) return kernel_in_registers<ScaledAdd<In, Out>, true>(job, plan);
  }
  return job.centred ? row_kernel_in_form<Job, In, Out, Centre::mean>(job, plan)
                     : row_kernel_in_form<Job, In, Out, Centre::zero>(job, plan);
}

}  // namespace norma::gpu
