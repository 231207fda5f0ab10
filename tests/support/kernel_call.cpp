#include "tests/support/kernel_call.hpp"

namespace checks {

using namespace kernels;

bool KernelCall::covers(const NormCase& c) {
  const bool is_l2 = c.kind == Kind::l2 || c.kind == Kind::normalize;
  const bool narrows_rows =
      c.dtype == DType::f32 && c.out_dtype && size_of(*c.out_dtype) == 2 && (!is_l2 || c.arg == -1);
  const bool adds_alike = c.residual.value_or(c.dtype) == c.dtype && c.uses_out;
  return adds_alike && (c.out_dtype.value_or(c.dtype) == c.dtype || narrows_rows);
}

KernelCall::KernelCall(const NormCase& c, NormInputs inputs)
    : case_(c),
      in_(std::move(inputs)),
      row_{c.eps, c.weight_offset, c.out_dtype, c.memory_efficient},
      l2_{c.arg, c.eps, c.out_dtype},
      weight_{c.arg == kWholeTensor ? std::nullopt : std::optional(c.arg)},
      group_{c.eps.value_or(1e-5), in_.mask, c.zero_padding, c.channels_last,
             c.silu ? Activation::silu : Activation::none} {
  const auto grad_of = [&](const Tensor& input, unsigned bit) {
    return input.defined() && (c.frozen & bit) == 0 ? empty(input.shape(), input.options()) : Tensor();
  };
  out_ = {empty(c.shape, in_.dy.options()), {}, grad_of(in_.x, 1), grad_of(in_.weight, 2), grad_of(in_.bias, 4)};
  if (c.residual) {
    out_.sum = empty(c.shape, in_.x.options());
    out_.dresidual = grad_of(in_.residual, 8);
    if (out_.dx.defined() && out_.dresidual.defined()) out_.dresidual = out_.dx;
  }
  if (c.kind == Kind::layer || c.kind == Kind::rms) normalized_shape_ = c.parameter_shape();
  BufferSizes sizes{};
  if (c.kind == Kind::layer) sizes = layer_norm_sizes(in_.x, normalized_shape_, row_);
  if (c.kind == Kind::rms) sizes = rms_norm_sizes(in_.x, normalized_shape_, row_);
  if (c.kind == Kind::l2 || c.kind == Kind::normalize) sizes = l2_norm_sizes(in_.x, l2_);
  if (c.kind == Kind::weight) sizes = weight_norm_sizes(in_.x, weight_);
  if (c.kind == Kind::group) sizes = group_norm_sizes(in_.x, c.arg, group_);
  stats_ = empty(sizes.stats, {DType::u8, in_.x.device()});
  workspace_ = empty(sizes.workspace, stats_.options());
}

void KernelCall::forward(bool inference) const {
  const Tensor stats = inference ? Tensor() : stats_;
  const Tensor &x = in_.x, &y = out_.y;
  if (case_.residual && case_.kind == Kind::layer) {
    return add_layer_norm_forward(x, in_.residual, normalized_shape_, in_.weight, in_.bias, y, out_.sum, stats,
                                  workspace_, row_);
  }
  if (case_.residual) {
    return add_rms_norm_forward(x, in_.residual, normalized_shape_, in_.weight, y, out_.sum, stats, workspace_, row_);
  }
  switch (case_.kind) {
    case Kind::layer:
      return layer_norm_forward(x, normalized_shape_, in_.weight, in_.bias, y, stats, workspace_, row_);
    case Kind::rms:
      return rms_norm_forward(x, normalized_shape_, in_.weight, y, stats, workspace_, row_);
    case Kind::weight:
      return weight_norm_forward(x, in_.weight, y, stats, workspace_, weight_);
    case Kind::group:
      return group_norm_forward(x, case_.arg, in_.weight, in_.bias, y, stats, workspace_, group_);
    case Kind::normalize:
      return normalize_forward(x, y, stats, workspace_, l2_);
    default:
      return l2_norm_forward(x, y, stats, workspace_, l2_);
  }
}

void KernelCall::backward() const {
  const Tensor &x = case_.memory_efficient ? out_.y : (case_.residual ? out_.sum : in_.x), &dy = in_.dy;
  const Tensor dsum = case_.uses_sum ? in_.dsum : Tensor();
  const RowNormGrads grads{out_.dx.defined() ? out_.dx : out_.dresidual, out_.dweight, out_.dbias};
  if (case_.residual && case_.kind == Kind::layer) {
    return add_layer_norm_backward(dy, dsum, x, normalized_shape_, in_.weight, in_.bias, stats_, grads, workspace_,
                                   row_);
  }
  if (case_.residual)
    return add_rms_norm_backward(dy, dsum, x, normalized_shape_, in_.weight, stats_, grads, workspace_, row_);
  switch (case_.kind) {
    case Kind::layer:
      return layer_norm_backward(dy, x, normalized_shape_, in_.weight, in_.bias, stats_, grads, workspace_, row_);
    case Kind::rms:
      return rms_norm_backward(dy, x, normalized_shape_, in_.weight, stats_, grads, workspace_, row_);
    case Kind::weight:
      return weight_norm_backward(dy, x, in_.weight, stats_, {out_.dx, out_.dweight}, workspace_, weight_);
    case Kind::group:
      return group_norm_backward(dy, x, case_.arg, in_.weight, in_.bias, stats_, grads, workspace_, group_);
    case Kind::normalize:
      return normalize_backward(dy, x, stats_, out_.dx, workspace_, l2_);
    default:
      return l2_norm_backward(dy, x, stats_, out_.dx, workspace_, l2_);
  }
}

}  // namespace checks
