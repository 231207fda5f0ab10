// The compiled variants of the row kernels with short-lived blocks, and the choice among them.
#pragma once

#include "cuda/norm/rows/backward.cuh"
#include "cuda/norm/rows/forward.cuh"

namespace norma::gpu {

/// The forward kernel with a weight for each element.
template <class Config>
NormKernel<NormForward, RowPlan> per_element_kernel(const Norm& norm) {
  using In = typename Config::In;
  const bool is_wide = (norm.weight ? norm.weight : norm.bias).dtype == dtype_of<Wide<In>>();
  return is_wide ? forward_rows<Config, Wide<In>> : forward_rows<Config, In>;
}

template <class Job, class In, class Out, Centre Around, Extras With, Form Rows>
NormKernel<Job, RowPlan> row_kernel(const Job& job, const RowPlan& plan) {
  using Config = Variant<In, Out, Around, With, Saves::input, Rows>;
  if constexpr (kIsBackward<Job>) {
    return backward_rows<Config>;
  } else {
    if (!plan.parameters.per_element) return forward_rows<Config, void>;
    return per_element_kernel<
        Variant<In, Out, Around, With, Saves::input, Rows == Form::any ? Form::by_element : Rows>>(job);
  }
}

/// Rare variants have fewer forms, to keep the build short.
template <class Job, class In, class Out, Centre Around>
NormKernel<Job, RowPlan> row_kernel_in_form(const Job& job, const RowPlan& plan) {
  if constexpr (!std::is_same_v<In, double>) {
    if (plan.form() == Form::plain) return row_kernel<Job, In, Out, Around, Extras::none, Form::plain>(job, plan);
    if constexpr (std::is_same_v<In, Out>) {
      if (plan.form() == Form::scalar) return row_kernel<Job, In, In, Around, Extras::none, Form::scalar>(job, plan);
      if (plan.form() == Form::aligned) return row_kernel<Job, In, In, Around, Extras::none, Form::aligned>(job, plan);
    }
  }
  return row_kernel<Job, In, Out, Around, Extras::none, Form::any>(job, plan);
}

template <class In, class Job, class Out>
NormKernel<Job, RowPlan> RowKernels<In, Job, Out>::find(const Job& job, const RowPlan& plan) {
  if constexpr (std::is_same_v<In, Out>) {
    if constexpr (!std::is_same_v<In, double>) {
      if constexpr (!kIsBackward<Job>) {
        if (plan.step != Step::none)
          return with_step<In>(plan.step, [&](auto variant) { return per_element_kernel<decltype(variant)>(job); });
      }
      if (job.has_mask_or_silu() && !plan.tiling.unaligned && plan.async_copies)
        return row_kernel<Job, In, In, Centre::mean, Extras::mask_or_silu, Form::aligned>(job, plan);
    }
    if (job.has_mask_or_silu())
      return row_kernel<Job, In, In, Centre::mean, Extras::mask_or_silu, Form::any>(job, plan);
  }
  return job.centred ? row_kernel_in_form<Job, In, Out, Centre::mean>(job, plan)
                     : row_kernel_in_form<Job, In, Out, Centre::zero>(job, plan);
}

}  // namespace norma::gpu
