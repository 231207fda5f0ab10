#include "core/ops/gemm.hpp"

#include <climits>
#include <norma/create.hpp>

#include "core/ops/broadcast.hpp"
#include "core/tensor/map.hpp"

namespace norma::detail {
namespace {

/// Describes a [batch, rows, columns] or [rows, columns] tensor to BLAS, which takes a transposed one as it is.
/// Any other layout is replaced by a copy.
backend::Matrix as_matrix(Tensor& x) {
  const int64_t rows = x.size(-2);
  const int64_t columns = x.size(-1);
  const int64_t batch_stride = x.rank() == 3 && x.size(0) > 1 ? x.stride(0) : 0;
  const int64_t row_pitch = rows == 1 ? columns : x.stride(-2);
  const int64_t column_pitch = columns == 1 ? rows : x.stride(-1);
  if ((columns == 1 || x.stride(-1) == 1) && row_pitch >= columns && row_pitch <= INT_MAX) {
    return {array_of(x), false, row_pitch, batch_stride};
  }
  if ((rows == 1 || x.stride(-2) == 1) && column_pitch >= rows && column_pitch <= INT_MAX) {
    return {array_of(x), true, column_pitch, batch_stride};
  }
  x = copy_of(x, x.options());
  return as_matrix(x);
}

}  // namespace

Tensor transposed(const Tensor& x) {
  View view = x.impl();
  view.shape = view.shape.with(-1, x.size(-2)).with(-2, x.size(-1));
  std::swap(view.strides[x.rank() - 1], view.strides[x.rank() - 2]);
  return make_tensor(std::move(view));
}

Tensor as_rows(const Tensor& x) { return x.rank() == 2 ? x : x.reshape({x.shape().with(-1, 1).numel(), x.size(-1)}); }

backend::GemmSizes sizes_of(const Tensor& a, const Tensor& b) {
  if (b.rank() == 3) return {a.size(0), a.size(1), b.size(2), a.size(2)};
  return {1, a.shape().with(-1, 1).numel(), b.size(1), a.size(-1)};
}

DType common_dtype(std::string_view op, std::string_view name, const Tensor& other, const Tensor& first) {
  require_floating(op, "the first input", first);
  require_floating(op, name, other);
  require_same_device(op, name, other, first);
  return product_dtype(promote(first.dtype(), other.dtype()));
}

DType check_linear(std::string_view op, const Tensor& x, const Tensor& weight, const Tensor& bias) {
  const DType dtype = common_dtype(op, "weight", weight, x);
  if (weight.rank() != 2 || x.rank() == 0 || x.size(-1) != weight.size(1)) {
    fail("{}: x has shape {} and weight {}, but they need [..., in] and [out, in]", op, x.shape(), weight.shape());
  }
  if (!bias.defined()) return dtype;
  common_dtype(op, "bias", bias, x);
  if (bias.shape() != Shape(weight.size(0))) {
    fail("{}: bias has shape {}, but weight {} needs [{}]", op, bias.shape(), weight.shape(), weight.size(0));
  }
  return dtype;
}

Saved save_operand(const Tensor& original, const Tensor& copy) {
  return save(size_of(original.dtype()) < size_of(copy.dtype()) && !is_recorded(original) ? original : copy);
}

Tensor GemmGroup::add(Tensor a, Tensor b, const Tensor& bias, DType wanted, const Tensor& total) {
  backend::Gemm job{sizes_of(a, b), dtype_, {}, {}, {}};
  job.adds = total.defined() && backend::backend_of(device_).adds_to_result(job);
  Tensor out = job.adds ? total : empty(a.shape().with(-1, job.n), {result_dtype(wanted), device_});
  last_is_queued_ = out.numel() > 0 && job.k > 0;
  if (last_is_queued_) {
    Tensor shift = packed(bias);
    if (a.rank() != b.rank()) a = as_rows(a.detach());
    job.a = as_matrix(a), job.b = as_matrix(b), job.out = array_of(out), job.bias = array_of(shift);
    jobs_[count_] = job;
    operands_[count_++] = {std::move(a), std::move(b), std::move(shift)};
    if (total.defined() && !job.adds) additions_.emplace_back(total, out);
  } else if (!total.defined()) {
    bias.defined() ? out.copy_from(bias) : out.fill(0);
  }
  return total.defined() ? total : out;
}

Tensor GemmGroup::add_row_sums(DType dtype) {
  if (!last_is_queued_) return {};
  backend::Gemm& job = jobs_[count_ - 1];
  if (!job.a.transposed || job.a.pitch != job.m) return {};
  Tensor sums = empty(job.m, {dtype, device_});
  job.row_sums = array_of(sums);
  return sums;
}

Tensor GemmGroup::run_with_gelu(const Tensor& out) const {
  const Tensor activated = empty(out.shape(), out.options());
  return count_ == 1 && backend::backend_of(device_).gemm_with_gelu(jobs_[0], array_of(activated)) ? activated
                                                                                                   : Tensor();
}

void GemmGroup::run() {
  if (count_ > 0) backend::backend_of(device_).gemm(std::span(jobs_).first(count_));
  for (const auto& [total, product] : additions_) map_into(total.impl(), MapOp::add, total.dtype(), {total, product});
  count_ = 0;
  operands_ = {};
  additions_.clear();
}

}  // namespace norma::detail
