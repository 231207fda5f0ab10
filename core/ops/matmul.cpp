#include <algorithm>
#include <climits>
#include <norma/create.hpp>
#include <norma/ops.hpp>

#include "core/autograd/tape.hpp"
#include "core/ops/broadcast.hpp"

namespace norma {

using namespace detail;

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
    return {x.data_ptr(), false, row_pitch, batch_stride};
  }
  if ((rows == 1 || x.stride(-2) == 1) && column_pitch >= rows && column_pitch <= INT_MAX) {
    return {x.data_ptr(), true, column_pitch, batch_stride};
  }
  x = copy_of(x, x.options());
  return as_matrix(x);
}

/// a·b + bias for two matrices, or two equal batches of them. Not recorded.
Tensor product(std::string_view op, Tensor a, Tensor b, const Tensor& bias = {}) {
  const int64_t batch = a.rank() == 3 ? a.size(0) : 1;
  const int64_t m = a.size(-2);
  const int64_t k = a.size(-1);
  const int64_t n = b.size(-1);
  if (std::max({batch, m, n, k}) > INT_MAX) {
    fail("{}: got matrices {} and {}, but needs each size below 2^31", op, a.shape(), b.shape());
  }
  Tensor out = empty(a.shape().with(-1, n), a.options());
  if (out.numel() > 0 && k > 0) {
    const Tensor shift = packed(bias);
    backend_of(a).multiply(
        {a.dtype(), batch, m, n, k, as_matrix(a), as_matrix(b), out.data_ptr(), array_of(shift).data});
  } else if (bias.defined()) {
    out.copy_from(bias);
  } else {
    out.fill(0);
  }
  return out;
}

Tensor recorded_product(std::string_view op, const Tensor& a, const Tensor& b, const Tensor& bias = {}) {
  Tensor y = product(op, a, b, bias);
  if (!is_recorded(a, b, bias)) return y;
  // A transposed operand gets a transposed gradient, which is contiguous again when it reaches the weight.
  const bool b_transposed = b.stride(-2) == 1 && b.stride(-1) != 1;
  return record_one(op, std::move(y), {a, b, bias},
                    [op, b_transposed, saved_a = save(is_recorded(b) ? a : Tensor()),
                     saved_b = save(is_recorded(a) ? b : Tensor())](const BackwardContext& context) {
                      const auto flip = [](const Tensor& x) { return x.transpose(-1, -2); };
                      const Tensor& dy = context.grads[0];
                      std::vector<Tensor> grads(3);
                      if (context.needs(0)) grads[0] = product(op, dy, flip(saved_b.get()));
                      if (context.needs(1)) {
                        grads[1] = b_transposed ? flip(product(op, flip(dy), saved_a.get()))
                                                : product(op, flip(saved_a.get()), dy);
                      }
                      if (context.needs(2)) grads[2] = sum(dy, 0);
                      return grads;
                    });
}

/// [..., k] times [k, n], as one matrix product.
Tensor rows_times_matrix(std::string_view op, const Tensor& x, const Tensor& matrix, const Tensor& bias = {}) {
  if (x.rank() == 2) return recorded_product(op, x, matrix, bias);
  const Tensor rows = x.reshape({x.shape().with(-1, 1).numel(), x.size(-1)});
  return recorded_product(op, rows, matrix, bias).reshape(x.shape().with(-1, matrix.size(1)));
}

DType common_dtype(std::string_view op, std::string_view name, const Tensor& other, const Tensor& first) {
  require_floating(op, "the first input", first);
  require_floating(op, name, other);
  require_same_device(op, name, other, first);
  return promote(first.dtype(), other.dtype());
}

Shape leading_axes(const Shape& shape, int dropped) { return {shape.begin(), shape.end() - dropped}; }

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
  const int64_t k = a.size(-1);
  if (b.rank() == 1) return matmul(a, b.reshape({k, 1})).reshape(leading_axes(a.shape(), 1));
  if (b.rank() == 2) return rows_times_matrix("matmul", a.to(dtype), b.to(dtype));
  const int64_t n = b.size(-1);
  if (a.rank() == 1) return matmul(a.reshape({1, k}), b).reshape(followed_by(leading_axes(b.shape(), 2), {n}));

  const Shape batch = broadcast_shapes("matmul", leading_axes(a.shape(), 2), leading_axes(b.shape(), 2));
  const auto stack = [&](const Tensor& x) {
    const Tensor expanded = x.to(dtype).expand(followed_by(batch, {x.size(-2), x.size(-1)}));
    return batch.rank() == 1 ? expanded : expanded.reshape({batch.numel(), x.size(-2), x.size(-1)});
  };
  return recorded_product("matmul", stack(a), stack(b)).reshape(followed_by(batch, {a.size(-2), n}));
}

Tensor linear(const Tensor& x, const Tensor& weight, const Tensor& bias) {
  const DType dtype = common_dtype("linear", "weight", weight, x);
  if (weight.rank() != 2 || x.rank() == 0 || x.size(-1) != weight.size(1)) {
    fail("linear: x has shape {} and weight {}, but they need [..., in] and [out, in]", x.shape(), weight.shape());
  }
  if (bias.defined()) {
    common_dtype("linear", "bias", bias, x);
    if (bias.shape() != Shape(weight.size(0))) {
      fail("linear: bias has shape {}, but weight {} needs [{}]", bias.shape(), weight.shape(), weight.size(0));
    }
  }
  return rows_times_matrix("linear", x.to(dtype), weight.to(dtype).transpose(0, 1),
                           bias.defined() ? bias.to(dtype) : bias);
}

}  // namespace norma
