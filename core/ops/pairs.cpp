// Rotary embeddings and SwiGLU, which pair the two halves of each row. Where the device has no kernel for them, and in
// a recorded backward pass, they are made of other operations.
#include <norma/create.hpp>
#include <norma/ops.hpp>
#include <norma/ops/elementwise.hpp>

#include "core/autograd/tape.hpp"
#include "core/base/trace.hpp"
#include "core/ops/broadcast.hpp"

namespace norma::ops {

using namespace detail;
using backend::PairOp;

namespace {

int64_t checked_pairs(std::string_view op, const Tensor& x) {
  require_floating(op, "x", x);
  if (x.rank() == 0 || x.size(-1) % 2 != 0) fail("{}: x has shape {}, but needs an even last size", op, x.shape());
  return x.size(-1) / 2;
}

/// The result of the device's kernel, or undefined. The other tensors broadcast to x's rows.
Tensor run_on_pairs(PairOp op, const Tensor& x, const Tensor& cos, const Tensor& sin, const Tensor& dy = {}) {
  if (!x.device().is_cuda() || x.rank() > 4 || x.numel() == 0) return {};
  backend::Pairs job{.op = op, .sizes = {1, 1, 1}, .pairs = x.size(-1) / 2};
  // Attention takes heads that lie inside the rows, as `split_heads` leaves them, and keeps them so.
  const bool heads_inside = x.rank() == 4 && x.stride(1) < x.stride(2);
  const Shape shape = x.shape().with(-1, op == PairOp::swiglu ? job.pairs : 2 * job.pairs);
  Tensor out = empty(shape, x.options());
  if (heads_inside) out.impl().strides = {out.stride(0), shape[3], shape[1] * shape[3], 1};
  const std::array<int, 3> axes = {heads_inside ? -3 : -2, heads_inside ? -2 : -3, -4};

  bool rows_are_dense = true;
  const auto rows_of = [&](const Tensor& tensor, int64_t width) {
    backend::StridedRows rows{array_of(tensor)};
    if (!tensor.defined()) return rows;
    const View view = broadcast_view("rotary", tensor, shape.with(-1, width));
    rows_are_dense = rows_are_dense && view.strides[x.rank() - 1] == 1;
    for (int i = 0; i < x.rank() - 1; ++i) {
      job.sizes[i] = shape[axes[i]];
      rows.strides[i] = view.strides[x.rank() + axes[i]];
    }
    return rows;
  };
  job.x = rows_of(x, 2 * job.pairs), job.out = rows_of(out, shape[-1]);
  job.cos = rows_of(cos, job.pairs), job.sin = rows_of(sin, job.pairs), job.dy = rows_of(dy, job.pairs);
  note_work(out.impl(), op, x, cos, sin, dy);
  return rows_are_dense && backend_of(x).pairs(job) ? out : Tensor();
}

/// cos and sin have a wide dtype.
Tensor rotated(PairOp op, const Tensor& x, const Tensor& cos, const Tensor& sin) {
  const bool may_fuse = cos.dtype() == DType::f32 && sin.dtype() == DType::f32 && !is_recorded(cos, sin);
  if (Tensor y = may_fuse ? run_on_pairs(op, x, cos, sin) : Tensor(); y.defined()) {
    const PairOp back = op == PairOp::rotate ? PairOp::rotate_back : PairOp::rotate;
    return record_unary("rotary", std::move(y), x, [back, cos = save(cos), sin = save(sin)](const Tensor& dy) {
      return rotated(back, dy, cos.get(), sin.get());
    });
  }
  const int64_t half = x.size(-1) / 2;
  const Tensor a = x.slice(-1, 0, half), b = x.slice(-1, half, 2 * half), turn = op == PairOp::rotate ? sin : -sin;
  return cat({(a * cos - b * turn).to(x.dtype()), (b * cos + a * turn).to(x.dtype())}, -1);
}

Tensor composed_swiglu(const Tensor& x) {
  const int64_t half = x.size(-1) / 2;
  return silu(x.slice(-1, 0, half)) * x.slice(-1, half, 2 * half);
}

}  // namespace

Tensor rotary(const Tensor& x, const Tensor& cos, const Tensor& sin) {
  const backend::Trace trace("rotary");
  const int64_t half = checked_pairs("rotary", x);
  const auto checked = [&](std::string_view name, const Tensor& table) {
    require_floating("rotary", name, table);
    require_same_device("rotary", name, table, x);
    broadcast_view("rotary", table, x.shape().with(-1, half));
    return table.to(backend::wide_dtype(promote(x.dtype(), table.dtype())));
  };
  return rotated(PairOp::rotate, x, checked("cos", cos), checked("sin", sin));
}

Tensor swiglu(const Tensor& x) {
  const backend::Trace trace("swiglu");
  checked_pairs("swiglu", x);
  Tensor y = run_on_pairs(PairOp::swiglu, x, {}, {});
  if (!y.defined()) return composed_swiglu(x);
  const auto backward = [x = save(x)](const BackwardContext& context) -> std::vector<Tensor> {
    if (context.is_recorded) {
      return differentiate(context, {x.get()}, [](const auto& in) { return std::vector{composed_swiglu(in[0])}; });
    }
    const Tensor& dy = context.grads[0];
    const Tensor dx = run_on_pairs(PairOp::swiglu_grad, x.get(), {}, {}, dy);
    // A new copy of dy is dense and aligned, as the forward pass has found x to be.
    return {dx.defined() ? dx : run_on_pairs(PairOp::swiglu_grad, x.get(), {}, {}, dy.clone())};
  };
  return record_one("swiglu", std::move(y), {x}, backward, kTwiceDifferentiable);
}

}  // namespace norma::ops
