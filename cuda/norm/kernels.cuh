// The list of compiled variants, and the choice among them.
#pragma once

#include "cuda/norm/columns/kernels.cuh"
#include "cuda/norm/rows/backward.cuh"
#include "cuda/norm/rows/backward_persistent.cuh"
#include "cuda/norm/rows/forward.cuh"

namespace norma::gpu {

/// Rare variants have fewer forms, to keep the build short.
template <class In, class Out, Centre Around, Saves Saving, class Visit>
auto with_form(Form form, Visit visit) {
  if constexpr (Saving == Saves::input && !std::is_same_v<In, double>) {
    if (form == Form::plain) return visit(Variant<In, Out, Around, Extras::none, Saving, Form::plain>{});
    if constexpr (std::is_same_v<In, Out>) {
      if (form == Form::scalar) return visit(Variant<In, Out, Around, Extras::none, Saving, Form::scalar>{});
      if (form == Form::aligned) return visit(Variant<In, Out, Around, Extras::none, Saving, Form::aligned>{});
    }
  }
  return visit(Variant<In, Out, Around, Extras::none, Saving, Form::any>{});
}

/// Calls visit(Variant{}).
template <class In, class Out, Saves Saving, class Visit>
auto with_row_variant(const Norm& norm, const RowPlan& plan, Visit visit) {
  if constexpr (Saving == Saves::input && std::is_same_v<In, Out>) {
    if constexpr (!std::is_same_v<In, double>) {
      if (norm.has_mask_or_silu() && !plan.parameters.per_element && plan.form() != Form::any) {
        return visit(Variant<In, In, Centre::mean, Extras::mask_or_silu, Saving, Form::aligned>{});
      }
    }
    if (norm.has_mask_or_silu()) return visit(Variant<In, In, Centre::mean, Extras::mask_or_silu>{});
  }
  return norm.centred ? with_form<In, Out, Centre::mean, Saving>(plan.form(), visit)
                      : with_form<In, Out, Centre::zero, Saving>(plan.form(), visit);
}

template <class In, class Out>
NormKernel<NormForward, RowPlan> row_kernel(const NormForward& job, const RowPlan& plan) {
  return with_row_variant<In, Out, Saves::input>(job, plan, [&](auto variant) -> NormKernel<NormForward, RowPlan> {
    using Config = decltype(variant);
    if constexpr (!Config::kMaskOrSilu || !Config::kAligned) {
      const bool narrow = (job.weight ? job.weight : job.bias).dtype == job.x_dtype;
      if (plan.parameters.per_element) return narrow ? forward_rows<Config, In> : forward_rows<Config, Wide<In>>;
    }
    return forward_rows<Config, void>;
  });
}

template <class In, class Out>
NormKernel<NormBackward, RowPlan> row_kernel(const NormBackward& job, const RowPlan& plan) {
  using Kernel = NormKernel<NormBackward, RowPlan>;
  if (job.from_output) {
    return with_row_variant<In, Out, Saves::output>(
        job, plan, [](auto variant) -> Kernel { return backward_persistent<decltype(variant)>; });
  }
  return with_row_variant<In, Out, Saves::input>(job, plan, [&](auto variant) -> Kernel {
    using Config = decltype(variant);
    if constexpr (!Config::kScalar && (!Config::kMaskOrSilu || !Config::kAligned)) {
      if (plan.persistent.enabled) return backward_persistent<Config>;
    }
    return backward_rows<Config>;
  });
}

template <class Config, class Job>
NormKernel<Job, ColumnPlan> column_kernel(const ColumnPlan& plan) {
  const bool moves_packs = plan.tiling.pack_size > 1;
  if constexpr (std::is_same_v<Job, NormForward>) {
    return moves_packs ? forward_columns<Config, Config::kVector> : forward_columns<Config, 1>;
  } else {
    return moves_packs ? backward_columns<Config, Config::kVector> : backward_columns<Config, 1>;
  }
}

template <class In, class Job, class Out>
NormKernel<Job, RowPlan> NormKernels<In, Job, Out>::find(const Job& job, const RowPlan& plan) {
  return row_kernel<In, Out>(job, plan);
}

template <class In, class Job, class Out>
NormKernel<Job, ColumnPlan> NormKernels<In, Job, Out>::find(const Job& job, const ColumnPlan& plan) {
  return job.centred ? column_kernel<Variant<In, In, Centre::mean, Extras::mask_or_silu>, Job>(plan)
                     : column_kernel<Variant<In, In, Centre::zero, Extras::none>, Job>(plan);
}

}  // namespace norma::gpu
