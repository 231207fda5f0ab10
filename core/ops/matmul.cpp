#include <algorithm>
#include <climits>
#include <norma/create.hpp>
#include <norma/ops.hpp>

#include "core/autograd/pass.hpp"
#include "core/base/trace.hpp"
#include "core/ops/broadcast.hpp"
#include "core/ops/elementwise.hpp"
#include "core/ops/gemm.hpp"
#include "core/tensor/by_products.hpp"

namespace norma {

using namespace detail;

namespace {

bool is_transposed(const Tensor& x) { return x.rank() > 1 && x.stride(-2) == 1 && x.stride(-1) != 1; }

/// An operand in another dtype, still transposed or repeated if it was. Not recorded.
Tensor converted(std::string_view op, const Tensor& x, DType dtype) {
  if (is_transposed(x)) return transposed(packed(transposed(x), dtype));
  if (x.rank() < 3 || x.stride(0) != 0) return packed(x, dtype);
  return make_tensor(broadcast_view(op, packed(x.detach().slice(0, 0, 1), dtype), x.shape()));
}

/// `converted`, or the copy that an earlier product of this pass has saved. A write through `data_ptr()` leaves no
/// trace, so a buffer whose address has been asked for is converted each time.
Tensor converted_once(std::string_view op, const Tensor& x, DType dtype) {
  if (Tensor rounded = rounded_by_product(x, dtype); rounded.defined()) return rounded;
  TapeImpl* tape = recording_tape();
  const View& view = x.impl();
  if (tape == nullptr || !tape->needs_grad(x) || !view.storage->block) return converted(op, x, dtype);
  const std::uint64_t original = fingerprint(x);
  TapeImpl::Rounded& rounded = tape->rounded()[{view.storage.get(), original, dtype}];
  if (View copy = rounded.view; !view.storage->is_exposed && (copy.storage = rounded.copy.lock())) {
    if (copy.storage->block) backend_of(x).allocator().follow_users(*copy.storage->block);  // on any stream
    return make_tensor(std::move(copy));
  }
  Tensor copy = converted(op, x, dtype);
  copy.impl().storage->origin = original;  // so that a checkpoint need not find the copy in both of its runs
  rounded = {view.storage, copy.impl().storage, copy.impl()};
  rounded.view.storage = nullptr;
  return copy;
}

Tensor recorded_gemm(std::string_view op, DType dtype, DType result, const Tensor& a, const Tensor& b,
                     const Tensor& bias = {}, Tensor* gelu = nullptr, const Tensor& before_gelu = {});

struct GemmGradient {
  static constexpr int64_t kMostInOneLaunch = 1 << 20;  // elements of dy
  Saved a, b;
  DType dtype, a_dtype, b_dtype, bias_dtype;
  bool b_transposed, b_is_matrix;
  bool a_is_before_gelu;  // the operand is gelu_tanh of what is saved

  std::vector<Tensor> operator()(const BackwardContext& context) {
    if (context.is_recorded) return recorded(context);
    const Tensor dy = rows_of(context.grads[0].to(dtype));
    const auto operand = [&](Saved& saved) {
      const Tensor x = take(context, saved);
      return size_of(x.dtype()) < size_of(dtype) ? converted("matmul", x, dtype) : x;
    };
    GemmGroup gemms(dtype, dy.device());
    std::vector<Tensor> grads(3);
    if (context.needs(2)) grads[2] = column_sums_by_product(dy);
    const auto add_gradient_of_a = [&] {
      BackwardPass& pass = *context.pass;
      const DType wanted = pass.takes_narrow(context.edges[0]) ? dtype : a_dtype;
      Tensor total = pass.claim_total(context.edges[0], gemms.result_dtype(a_dtype));
      if (!total.defined()) total = pass.claim_total(context.edges[0], gemms.result_dtype(wanted));
      grads[0] = gemms.add(dy, transposed(operand(b)), {}, total.defined() ? total.dtype() : wanted,
                           total.defined() ? rows_of(total) : total);
    };
    const auto add_gradient_of_b = [&] {
      const Tensor rows = rows_of(a_is_before_gelu ? gelu_tanh(operand(a)) : operand(a));
      // A transposed operand gets a transposed gradient, which is contiguous again when it reaches the weight.
      grads[1] = b_transposed ? transposed(gemms.add(transposed(dy), rows, {}, b_dtype))
                              : gemms.add(transposed(rows), dy, {}, b_dtype);
      if (b_transposed && context.needs(2) && !grads[2].defined()) grads[2] = gemms.add_row_sums(bias_dtype);
    };
    // Small products share a launch. Of large ones, the first frees the larger operand before the second needs memory.
    const bool is_large = dy.numel() > kMostInOneLaunch, is_a_larger = is_large && dy.size(-2) >= dy.size(-1);
    for (const int input : is_a_larger ? std::array{1, 0} : std::array{0, 1}) {
      if (context.needs(input)) input == 0 ? add_gradient_of_a() : add_gradient_of_b();
      if (is_large) gemms.run();
    }
    gemms.run();
    if (context.needs(2) && !grads[2].defined()) grads[2] = sum(dy, 0);
    if (context.needs(0) && dy.rank() != context.grads[0].rank())
      grads[0] = grads[0].reshape(context.grads[0].shape().with(-1, grads[0].size(1)));
    return grads;
  }

  std::vector<Tensor> recorded(const BackwardContext& context) const {
    const Tensor &dy = context.grads[0], rows = rows_of(dy);
    const auto left = [&] { return a_is_before_gelu ? gelu_tanh(a.get()) : a.get(); };
    return {
        context.needs(0) ? recorded_gemm("matmul", dtype, a_dtype, dy, b.get().transpose(-1, -2)) : Tensor(),
        context.needs(1) ? recorded_gemm("matmul", dtype, b_dtype, rows_of(left()).transpose(-1, -2), rows) : Tensor(),
        context.needs(2) ? sum(rows, 0) : Tensor()};
  }

  Tensor rows_of(const Tensor& x) const { return b_is_matrix ? as_rows(x) : x; }
};

/// a·b + bias as in a GemmGroup, with each of them rounded to `dtype`. If the device can, it also sets `gelu` to the
/// result's `gelu_tanh`, which is not recorded. If a is the `gelu_tanh` of `before_gelu`, only that is saved.
Tensor recorded_gemm(std::string_view op, DType dtype, DType result, const Tensor& a, const Tensor& b,
                     const Tensor& bias, Tensor* gelu, const Tensor& before_gelu) {
  if (a.rank() != b.rank() && !a.is_contiguous())
    return recorded_gemm(op, dtype, result, a.contiguous(), b, bias, gelu, before_gelu);
  const backend::Trace trace(op);
  const backend::GemmSizes sizes = sizes_of(a, b);
  if (std::max({sizes.batch, sizes.m, sizes.n, sizes.k}) > INT_MAX) {
    fail("{}: got matrices {} and {}, but needs each size below 2^31", op, a.shape(), b.shape());
  }
  const bool device_rounds = size_of(dtype) == 2 && backend_of(a).rounds_operands(sizes);
  const auto operand = [&](const Tensor& x) {
    const bool as_it_is = !x.defined() || x.dtype() == dtype || (device_rounds && x.dtype() == DType::f32);
    // The product's gradient goes straight to x. Only a second derivative passes through the copy's own node.
    return as_it_is ? x : record_unary("to", converted_once(op, x, dtype), x, [](const Tensor& dy) { return dy; });
  };
  const Tensor left = operand(a);
  const Tensor right = operand(b);
  GemmGroup gemms(dtype, a.device());
  Tensor y = gemms.add(left, right, operand(bias), result);
  if (gelu != nullptr) *gelu = gemms.run_with_gelu(y);
  if (gelu == nullptr || !gelu->defined()) gemms.run();
  note_work(y.impl(), op, dtype, a, b, bias);
  if (gelu != nullptr && gelu->defined()) note_work(gelu->impl(), y);
  if (!is_recorded(a, b, bias)) return y;
  y.impl().storage->has_bias = is_recorded(bias) && !device_rounds;  // a small product sums its dy itself
  return record_one(
      op, std::move(y), {a, b, bias},
      GemmGradient{is_recorded(b) ? save_operand(a, before_gelu.defined() ? before_gelu : left) : Saved(),
                   is_recorded(a) ? save_operand(b, right) : Saved(), dtype, a.dtype(), b.dtype(),
                   bias.defined() ? bias.dtype() : dtype, is_transposed(b), b.rank() == 2, before_gelu.defined()},
      kTwiceDifferentiable);
}

/// The result of `linear`, and its `gelu_tanh`.
std::pair<Tensor, Tensor> linear_and_gelu(std::string_view op, const Tensor& x, const Tensor& weight,
                                          const Tensor& bias) {
  const DType dtype = check_linear(op, x, weight, bias);
  Tensor y;
  const Tensor z = recorded_gemm(op, dtype, dtype, x, weight.transpose(0, 1), bias, &y);
  return {z, y.defined() ? record_function("gelu_tanh", std::move(y), z, MapOp::gelu_tanh_grad) : gelu_tanh(z)};
}

Shape followed_by(Shape shape, std::initializer_list<int64_t> sizes) {
  for (const int64_t size : sizes) shape.push_back(size);
  return shape;
}

}  // namespace

Tensor matmul(const Tensor& a, const Tensor& b) {
  const DType dtype = common_dtype("matmul", "the second input", b, a);
  if (a.rank() == 0 || b.rank() == 0 || a.size(-1) != b.size(b.rank() == 1 ? 0 : -2)) {
    fail("matmul: got shapes {} and {}, but needs [..., m, k] and [..., k, n]", a.shape(), b.shape());
  }
  return matmul_in(dtype, a, b, dtype);
}

Tensor detail::matmul_in(DType dtype, const Tensor& a, const Tensor& b, DType result) {
  const int64_t k = a.size(-1);
  if (b.rank() == 1) return matmul_in(dtype, a, b.reshape({k, 1}), result).reshape(leading_axes(a.shape(), 1));
  if (b.rank() == 2) return recorded_gemm("matmul", dtype, result, a, b);
  const int64_t n = b.size(-1);
  if (a.rank() == 1)
    return matmul_in(dtype, a.reshape({1, k}), b, result).reshape(followed_by(leading_axes(b.shape(), 2), {n}));

  const Shape batch = broadcast_shapes("matmul", leading_axes(a.shape(), 2), leading_axes(b.shape(), 2));
  const auto stack = [&](const Tensor& x) {
    const Tensor expanded = x.expand(followed_by(batch, {x.size(-2), x.size(-1)}));
    return batch.rank() == 1 ? expanded : expanded.reshape({batch.numel(), x.size(-2), x.size(-1)});
  };
  return recorded_gemm("matmul", dtype, result, stack(a), stack(b)).reshape(followed_by(batch, {a.size(-2), n}));
}

Tensor linear(const Tensor& x, const Tensor& weight, const Tensor& bias) {
  const DType dtype = check_linear("linear", x, weight, bias);
  return recorded_gemm("linear", dtype, dtype, x, weight.transpose(0, 1), bias);
}

Tensor linear_gelu(const Tensor& x, const Tensor& weight, const Tensor& bias) {
  return linear_and_gelu("linear_gelu", x, weight, bias).second;
}

Tensor gelu_mlp(const Tensor& x, const Tensor& up, const Tensor& up_bias, const Tensor& down, const Tensor& down_bias) {
  const auto [z, y] = linear_and_gelu("gelu_mlp", x, up, up_bias);
  const DType dtype = check_linear("gelu_mlp", y, down, down_bias);
  return recorded_gemm("gelu_mlp", dtype, dtype, y, down.transpose(0, 1), down_bias, nullptr, z);
}

}  // namespace norma
