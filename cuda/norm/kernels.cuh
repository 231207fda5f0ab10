// The list of compiled variants, and the choice among them.
#pragma once

#include "cuda/norm/columns/kernels.cuh"
#include "cuda/norm/rows/backward.cuh"
#include "cuda/norm/rows/backward_persistent.cuh"
#include "cuda/norm/rows/forward.cuh"

namespace norma::gpu {

template <class Visit>
auto with_flag(bool flag, Visit visit) {
  return flag ? visit(std::true_type{}) : visit(std::false_type{});
}

/// Rare variants have fewer forms, to keep the build short.
template <class X, class Y, bool Centred, bool FromOutput, class Visit>
auto with_form(Form form, Visit visit) {
  if constexpr (!FromOutput && sizeof(X) < 8) {
    if (form == Form::plain) return visit(Variant<X, Y, Centred, false, false, Form::plain>{});
    if constexpr (std::is_same_v<X, Y>) {
      if (form == Form::scalar) return visit(Variant<X, Y, Centred, false, false, Form::scalar>{});
      if (form == Form::aligned) return visit(Variant<X, Y, Centred, false, false, Form::aligned>{});
    }
  }
  return visit(Variant<X, Y, Centred, false, FromOutput>{});
}

/// Calls visit(Variant{}).
template <class X, bool FromOutput, class Visit>
auto with_row_variant(const Norm& norm, const RowPlan& plan, Visit visit) {
  if constexpr (!FromOutput) {
    if constexpr (sizeof(X) < 8) {
      if (norm.has_mask_or_silu() && !plan.per_element && plan.form() != Form::any)
        return visit(Variant<X, X, true, true, false, Form::aligned>{});
    }
    if (norm.has_mask_or_silu()) return visit(Variant<X, X, true, true>{});
  }
  return with_flag(norm.centred, [&](auto centred) {
    constexpr bool kCentred = decltype(centred)::value;
    if constexpr (std::is_same_v<X, float>) {
      if (norm.y_dtype == DType::f16) return with_form<X, F16, kCentred, FromOutput>(plan.form(), visit);
      if (norm.y_dtype == DType::bf16) return with_form<X, BF16, kCentred, FromOutput>(plan.form(), visit);
    }
    return with_form<X, X, kCentred, FromOutput>(plan.form(), visit);
  });
}

template <class X, class Visit>
auto with_column_variant(const Norm& norm, Visit visit) {
  return norm.centred ? visit(Variant<X, X, true, true>{}) : visit(Variant<X, X, false, false>{});
}

template <class X>
NormKernel<NormForward, RowPlan> NormKernels<X>::find(const NormForward& job, const RowPlan& plan) {
  return with_row_variant<X, false>(job, plan, [&](auto variant) -> NormKernel<NormForward, RowPlan> {
    using K = decltype(variant);
    if constexpr (!K::kGated || !K::kAligned) {
      const bool narrow = (job.weight ? job.weight : job.bias).dtype == job.x_dtype;
      if (plan.per_element) return narrow ? forward_rows<K, X> : forward_rows<K, Wide<X>>;
    }
    return forward_rows<K, void>;
  });
}

template <class X>
NormKernel<NormBackward, RowPlan> NormKernels<X>::find(const NormBackward& job, const RowPlan& plan) {
  using Kernel = NormKernel<NormBackward, RowPlan>;
  if (job.from_output) {
    return with_row_variant<X, true>(job, plan,
                                     [](auto variant) -> Kernel { return backward_loop<decltype(variant)>; });
  }
  return with_row_variant<X, false>(job, plan, [&](auto variant) -> Kernel {
    using K = decltype(variant);
    if constexpr (!K::kScalar && (!K::kGated || !K::kAligned)) {
      if (plan.loops) return backward_loop<K>;
    }
    return backward_rows<K>;
  });
}

template <class X>
NormKernel<NormForward, ColumnPlan> NormKernels<X>::find(const NormForward& job, const ColumnPlan& plan) {
  return with_column_variant<X>(job, [&](auto variant) -> NormKernel<NormForward, ColumnPlan> {
    return plan.width > 1 ? forward_columns<decltype(variant), 16 / sizeof(X)> : forward_columns<decltype(variant), 1>;
  });
}

template <class X>
NormKernel<NormBackward, ColumnPlan> NormKernels<X>::find(const NormBackward& job, const ColumnPlan& plan) {
  return with_column_variant<X>(job, [&](auto variant) -> NormKernel<NormBackward, ColumnPlan> {
    return plan.width > 1 ? backward_columns<decltype(variant), 16 / sizeof(X)>
                          : backward_columns<decltype(variant), 1>;
  });
}

}  // namespace norma::gpu
