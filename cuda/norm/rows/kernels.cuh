// The compiled variants of the row kernels with short-lived blocks, and the choice among them.
#pragma once

#include "cuda/norm/rows/backward.cuh"
#include "cuda/norm/rows/forward.cuh"

namespace norma::gpu {

template <class Job, class Config>
NormKernel<Job, RowPlan> row_kernel(const Job& job, const RowPlan& plan) {
  using In = typename Config::In;
  if constexpr (std::is_same_v<Job, NormBackward>) {
    return backward_rows<Config>;
  } else {
    if constexpr (Config::kPlain) {
      const bool narrow = (job.weight ? job.weight : job.bias).dtype == job.x_dtype;
      if (plan.parameters.per_element) return narrow ? forward_rows<Config, In> : forward_rows<Config, Wide<In>>;
    }
    return forward_rows<Config, void>;
  }
}

/// Rare variants have fewer forms, to keep the build short.
template <class Job, class In, class Out, Centre Around>
NormKernel<Job, RowPlan> row_kernel_in_form(const Job& job, const RowPlan& plan) {
  const auto in_form = [&]<Form Rows>() {
    return row_kernel<Job, Variant<In, Out, Around, Extras::none, Saves::input, Rows>>(job, plan);
  };
  if constexpr (!std::is_same_v<In, double>) {
    if (plan.form() == Form::plain) return in_form.template operator()<Form::plain>();
    if constexpr (std::is_same_v<In, Out>) {
      if (plan.form() == Form::scalar) return in_form.template operator()<Form::scalar>();
      if (plan.form() == Form::aligned) return in_form.template operator()<Form::aligned>();
    }
  }
  return in_form.template operator()<Form::any>();
}

template <class In, class Job, class Out>
NormKernel<Job, RowPlan> RowKernels<In, Job, Out>::find(const Job& job, const RowPlan& plan) {
  if constexpr (std::is_same_v<In, Out>) {
    if constexpr (!std::is_same_v<In, double>) {
      using Aligned = Variant<In, In, Centre::mean, Extras::mask_or_silu, Saves::input, Form::aligned>;
      if (job.has_mask_or_silu() && plan.form() != Form::any) return row_kernel<Job, Aligned>(job, plan);
    }
    if (job.has_mask_or_silu()) return row_kernel<Job, Variant<In, In, Centre::mean, Extras::mask_or_silu>>(job, plan);
  }
  return job.centred ? row_kernel_in_form<Job, In, Out, Centre::mean>(job, plan)
                     : row_kernel_in_form<Job, In, Out, Centre::zero>(job, plan);
}

}  // namespace norma::gpu
