#include "core/ops/elementwise.hpp"

#include <cmath>
#include <norma/create.hpp>
#include <norma/ops.hpp>

#include "core/autograd/pass.hpp"
#include "core/base/trace.hpp"
#include "core/ops/broadcast.hpp"
#include "core/tensor/by_products.hpp"
#include "core/tensor/layout.hpp"

namespace norma {

using namespace detail;

namespace {

bool is_whole(double value) { return std::abs(value) < 0x1p63 && std::trunc(value) == value; }

/// The result of an operation on tensors and numbers, before it is computed.
struct Outline {
  Shape shape;
  TensorOptions options;
};

/// A number takes the tensor's dtype if that is a float, or i64 or i32 and the number is whole. Otherwise the
/// result is f32, so that `pixels * 2` does not wrap around.
Outline outline(std::string_view op, MapInput a, MapInput b) {
  const Tensor& first = a.tensor != nullptr ? *a.tensor : *b.tensor;
  require_defined(op, "an input", first);
  if (a.tensor != nullptr && b.tensor != nullptr) {
    require_same_device(op, "the second input", *b.tensor, first);
    return {broadcast_shapes(op, first.shape(), b.tensor->shape()),
            {promote(first.dtype(), b.tensor->dtype()), first.device()}};
  }
  const double number = a.tensor != nullptr ? b.value : a.value;
  const bool keeps = is_floating(first.dtype()) || (size_of(first.dtype()) >= 4 && is_whole(number));
  return {first.shape(), {keeps ? first.dtype() : DType::f32, first.device()}};
}

Tensor arithmetic(std::string_view name, MapOp op, MapInput a, MapInput b) {
  const backend::Trace trace(name);
  Outline result = outline(name, a, b);
  if (!traits_of(op).takes_integers && !is_floating(result.options.dtype)) result.options.dtype = DType::f32;
  Tensor out = empty_in(layout_for(result.shape, std::array{a.tensor, b.tensor}), result.shape, result.options);
  map_into(out.impl(), op, out.dtype(), {a, b});
  return out;
}

/// Records a result of two tensors. Each gradient is a function of dy in the result's shape.
template <class GradA, class GradB>
Tensor record_binary(std::string_view name, Tensor result, const Tensor& a, const Tensor& b, GradA da, GradB db) {
  return record_one(
      name, std::move(result), {a, b},
      [da, db, a_shape = a.shape(), b_shape = b.shape()](const BackwardContext& context) {
        const Tensor& dy = context.grads[0];
        return std::vector{context.needs(0) ? sum_to(da(dy), a_shape) : Tensor(),
                           context.needs(1) ? sum_to(db(dy), b_shape) : Tensor()};
      },
      kTwiceDifferentiable);
}

/// Records a result whose gradient is dy times a constant.
Tensor record_scaled(std::string_view name, Tensor result, const Tensor& x, double slope) {
  return record_unary(name, std::move(result), x, [slope](const Tensor& dy) { return slope == 1 ? dy : dy * slope; });
}

Tensor unary(std::string_view name, MapOp op, MapOp grad_op, const Tensor& x, double argument = 0) {
  const backend::Trace trace(name);
  require_defined(name, "x", x);
  const bool keeps = is_floating(x.dtype()) || traits_of(op).takes_integers;
  Tensor y = empty_in(layout_of(x), x.shape(), {keeps ? x.dtype() : DType::f32, x.device()});
  map_into(y.impl(), op, y.dtype(), {x, argument});
  return record_function(name, std::move(y), x, grad_op, argument);
}

Tensor compare(std::string_view name, MapOp op, MapInput a, MapInput b) {
  const backend::Trace trace(name);
  const Outline result = outline(name, a, b);
  DType compute = result.options.dtype;
  // f32 does not hold every large integer.
  for (const MapInput& input : {a, b}) {
    if (input.tensor == nullptr || is_floating(input.tensor->dtype()) || size_of(input.tensor->dtype()) == 1) continue;
    if (is_floating(compute)) compute = DType::f64;
  }
  // A number is rounded as the tensor's values were, so that eq(full(1, 0.1), 0.1) holds in every dtype.
  for (MapInput* input : {&a, &b}) {
    if (input->tensor != nullptr || size_of(compute) != 2) continue;
    input->value = backend::with_float_type(
        compute, [&](auto type) { return backend::convert<double>(backend::convert<decltype(type)>(input->value)); });
  }
  const Layout layout = layout_for(result.shape, std::array{a.tensor, b.tensor});
  Tensor out = empty_in(layout, result.shape, {DType::boolean, result.options.device});
  map_into(out.impl(), op, compute, {a, b});
  return out;
}

Tensor select(const Tensor& condition, MapInput a, MapInput b) {
  const backend::Trace trace("where");
  const Outline values = outline("where", a, b);
  require_same_device("where", "the condition", condition, a.tensor != nullptr ? *a.tensor : *b.tensor);
  if (condition.dtype() != DType::boolean) fail("where: the condition is {}, but needs boolean", condition.dtype());
  const Shape shape = broadcast_shapes("where", condition.shape(), values.shape);
  Tensor out = empty_in(layout_for(shape, std::array{&condition, a.tensor, b.tensor}), shape, values.options);
  map_into(out.impl(), MapOp::where, out.dtype(), {condition, a, b});
  return out;
}

/// x where the condition is `wanted`, and a number elsewhere.
Tensor keep_where(const Tensor& condition, bool wanted, const Tensor& x, double other) {
  Tensor y = wanted ? select(condition, x, other) : select(condition, other, x);
  if (!is_recorded(x)) return y;
  return record_unary("where", std::move(y), x,
                      [wanted, chosen = save(condition), shape = x.shape()](const Tensor& dy) {
                        return sum_to(keep_where(chosen.get(), wanted, dy, 0), shape);
                      });
}

/// Writes the sums of slope(dy, x) over the axes from `first` up to the last one, and dx if it is defined. False if the
/// device has no kernel for that.
bool sum_slopes(const Tensor& sums, const Tensor& dx, MapOp slope, const Tensor& dy, const Tensor& x, int first) {
  if (x.dtype() != dy.dtype() || !x.is_contiguous() || !dy.is_contiguous()) return false;
  const backend::Reduce reduce{backend::ReduceOp::sum, around(x.shape(), first, x.rank() - 2), array_of(dy),
                               array_of(sums)};
  return backend_of(x).sum_slopes({reduce, slope, array_of(x), array_of(dx)});
}

/// dx = dy·f'(x), and as its by-product the gradient of a bias that x has, if the device can.
void write_slopes(const Tensor& dx, MapOp grad_op, const Tensor& dy, const Tensor& x, double argument) {
  if (x.impl().storage->has_bias && x.rank() > 1 && takes_by_products(dx)) {
    const Tensor sums = empty({1, x.size(-1)}, {DType::f32, x.device()});
    if (sum_slopes(sums, dx, grad_op, dy, x, 0)) return leave_by_products(dx, {}, sums);
  }
  map_into(dx.impl(), grad_op, dy.dtype(), {dy, x, argument});
}

/// The gradient of a factor of this shape. If rows of x share it, as they do a gate, it may be summed in the same pass.
Tensor factor_gradient(const Tensor& dy, const Tensor& x, const Shape& shape) {
  if (!x.device().is_cuda() || is_recorded(dy, x) || checkpoint_run() != 0 || x.shape() != dy.shape() || x.rank() < 2 ||
      x.numel() == 0)
    return dy * x;
  for (int first = x.rank() - 2; first >= 0 && shape != x.shape(); --first) {
    Shape summed = x.shape();
    for (int axis = first; axis < x.rank() - 1; ++axis) summed = summed.with(axis, 1);
    if (summed.numel() != shape.numel() || !broadcasts_to(shape, summed)) continue;
    const Tensor sums = empty(shape, dy.options());
    return sum_slopes(sums, {}, MapOp::multiply, dy, x, first) ? sums : dy * x;
  }
  return dy * x;
}

Tensor same(const Tensor& dy) { return dy; }

}  // namespace

Tensor detail::times_slope(std::string_view name, MapOp grad_op, const Tensor& dy, const Tensor& x, double argument) {
  Tensor dx = empty_in(layout_of(dy), dy.shape(), dy.options());
  write_slopes(dx, grad_op, dy, x, argument);
  if (!is_recorded(dy, x)) return dx;
  return record_binary(
      name, std::move(dx), dy, x,
      [=, x = save(x)](const Tensor& grad) { return times_slope(name, grad_op, grad, x.get(), argument); },
      [=, dy = save(dy), x = save(x)](const Tensor& grad) {
        const DType wide = backend::wide_dtype(grad.dtype());
        return times_curvature(grad_op, grad.to(wide) * dy.get(), x.get().to(wide), argument);
      });
}

Tensor detail::input_gradient(std::string_view name, MapOp grad_op, const BackwardContext& context, const Tensor& x,
                              double argument) {
  const Tensor& dy = context.grads[0];
  if (context.is_recorded || !can_overwrite(dy, layout_of(dy))) return times_slope(name, grad_op, dy, x, argument);
  ++dy.impl().storage->version;
  write_slopes(dy, grad_op, dy, x, argument);
  return dy;
}

Tensor detail::record_function(std::string_view name, Tensor y, const Tensor& x, MapOp grad_op, double argument) {
  if (!is_recorded(x)) return y;
  if (FullBackward after_norm = backward_after_norm(name, x, grad_op))
    return record_one(name, std::move(y), {x}, std::move(after_norm), kTwiceDifferentiable);
  // The gradient comes from x and not from the rounded result, which in 16 bits is too coarse. But a ReLU's result is
  // exact, and the next layer saves it anyway.
  const bool saves_result = grad_op == MapOp::relu_grad;
  if (saves_result) y.impl().storage->has_bias = x.impl().storage->has_bias;
  const auto backward = [=, at = save(saves_result ? y.detach() : x)](const BackwardContext& context) {
    return std::vector{input_gradient(name, grad_op, context, at.get(), argument)};
  };
  return record_one(name, std::move(y), {x}, backward, kTwiceDifferentiable);
}

Tensor operator+(const Tensor& a, const Tensor& b) {
  Tensor y = arithmetic("add", MapOp::add, a, b);
  return is_recorded(a, b) ? record_binary("add", std::move(y), a, b, same, same) : y;
}

Tensor operator-(const Tensor& a, const Tensor& b) {
  Tensor y = arithmetic("subtract", MapOp::subtract, a, b);
  if (!is_recorded(a, b)) return y;
  return record_binary("subtract", std::move(y), a, b, same, [](const Tensor& dy) { return -dy; });
}

Tensor operator*(const Tensor& a, const Tensor& b) {
  Tensor y = arithmetic("multiply", MapOp::multiply, a, b);
  if (!is_recorded(a, b)) return y;
  // Each factor is needed only for the other's gradient.
  const auto times = [](const Tensor& factor, const Tensor& other) {
    return [factor = save(is_recorded(other) ? factor : Tensor()), shape = other.shape()](const Tensor& dy) {
      return factor_gradient(dy, factor.get(), shape);
    };
  };
  return record_binary("multiply", std::move(y), a, b, times(b, a), times(a, b));
}

Tensor operator/(const Tensor& a, const Tensor& b) {
  Tensor y = arithmetic("divide", MapOp::divide, a, b);
  if (!is_recorded(a, b)) return y;
  return record_binary(
      "divide", std::move(y), a, b, [b = save(b)](const Tensor& dy) { return dy / b.get(); },
      [a = save(is_recorded(b) ? a : Tensor()), b = save(b)](const Tensor& dy) {
        return -(dy / b.get()) * (a.get() / b.get());
      });
}

Tensor operator+(const Tensor& a, double b) { return record_scaled("add", arithmetic("add", MapOp::add, a, b), a, 1); }
Tensor operator+(double a, const Tensor& b) { return b + a; }
Tensor operator-(const Tensor& a, double b) { return a + -b; }
Tensor operator-(double a, const Tensor& b) {
  return record_scaled("subtract", arithmetic("subtract", MapOp::subtract, a, b), b, -1);
}
Tensor operator*(const Tensor& a, double b) {
  return record_scaled("multiply", arithmetic("multiply", MapOp::multiply, a, b), a, b);
}
Tensor operator*(double a, const Tensor& b) { return b * a; }
Tensor operator/(const Tensor& a, double b) {
  return record_scaled("divide", arithmetic("divide", MapOp::divide, a, b), a, 1 / b);
}
Tensor operator/(double a, const Tensor& b) {
  Tensor y = arithmetic("divide", MapOp::divide, a, b);
  if (!is_recorded(b)) return y;
  return record_unary("divide", std::move(y), b,
                      [a, b = save(b)](const Tensor& dy) { return dy / b.get() * (-a / b.get()); });
}
Tensor operator-(const Tensor& x) {
  const backend::Trace trace("negate");
  require_defined("negate", "x", x);
  if (x.dtype() == DType::boolean) fail("negate: got boolean, but needs a number; eq(x, 0) is the logical not");
  return record_scaled("negate", map_like(x, MapOp::negate, {x}), x, -1);
}

Tensor exp(const Tensor& x) { return unary("exp", MapOp::exp, MapOp::exp_grad, x); }
Tensor log(const Tensor& x) { return unary("log", MapOp::log, MapOp::log_grad, x); }
Tensor sqrt(const Tensor& x) { return unary("sqrt", MapOp::sqrt, MapOp::sqrt_grad, x); }
Tensor abs(const Tensor& x) { return unary("abs", MapOp::abs, MapOp::abs_grad, x); }
Tensor sin(const Tensor& x) { return unary("sin", MapOp::sin, MapOp::sin_grad, x); }
Tensor cos(const Tensor& x) { return unary("cos", MapOp::cos, MapOp::cos_grad, x); }
Tensor pow(const Tensor& x, double exponent) { return unary("pow", MapOp::pow, MapOp::pow_grad, x, exponent); }
Tensor tanh(const Tensor& x) { return unary("tanh", MapOp::tanh, MapOp::tanh_grad, x); }
Tensor sigmoid(const Tensor& x) { return unary("sigmoid", MapOp::sigmoid, MapOp::sigmoid_grad, x); }
Tensor relu(const Tensor& x) { return unary("relu", MapOp::relu, MapOp::relu_grad, x); }
Tensor silu(const Tensor& x) { return unary("silu", MapOp::silu, MapOp::silu_grad, x); }
Tensor gelu(const Tensor& x) { return unary("gelu", MapOp::gelu, MapOp::gelu_grad, x); }
Tensor gelu_tanh(const Tensor& x) { return unary("gelu_tanh", MapOp::gelu_tanh, MapOp::gelu_tanh_grad, x); }

Tensor operator<(const Tensor& a, const Tensor& b) { return compare("<", MapOp::less, a, b); }
Tensor operator<(const Tensor& a, double b) { return compare("<", MapOp::less, a, b); }
Tensor operator<=(const Tensor& a, const Tensor& b) { return compare("<=", MapOp::less_equal, a, b); }
Tensor operator<=(const Tensor& a, double b) { return compare("<=", MapOp::less_equal, a, b); }
Tensor operator>(const Tensor& a, const Tensor& b) { return compare(">", MapOp::less, b, a); }
Tensor operator>(const Tensor& a, double b) { return compare(">", MapOp::less, b, a); }
Tensor operator>=(const Tensor& a, const Tensor& b) { return compare(">=", MapOp::less_equal, b, a); }
Tensor operator>=(const Tensor& a, double b) { return compare(">=", MapOp::less_equal, b, a); }
Tensor eq(const Tensor& a, const Tensor& b) { return compare("eq", MapOp::equal, a, b); }
Tensor eq(const Tensor& a, double b) { return compare("eq", MapOp::equal, a, b); }
Tensor ne(const Tensor& a, const Tensor& b) { return compare("ne", MapOp::not_equal, a, b); }
Tensor ne(const Tensor& a, double b) { return compare("ne", MapOp::not_equal, a, b); }

Tensor where(const Tensor& condition, const Tensor& a, const Tensor& b) {
  Tensor y = select(condition, a, b);
  if (!is_recorded(a, b)) return y;
  const Saved chosen = save(condition);
  return record_binary(
      "where", std::move(y), a, b, [chosen](const Tensor& dy) { return keep_where(chosen.get(), true, dy, 0); },
      [chosen](const Tensor& dy) { return keep_where(chosen.get(), false, dy, 0); });
}

Tensor where(const Tensor& condition, const Tensor& a, double b) { return keep_where(condition, true, a, b); }
Tensor where(const Tensor& condition, double a, const Tensor& b) { return keep_where(condition, false, b, a); }

Tensor& detail::assignable(const char* op, Tensor& x) {
  if (x.defined() && (x.impl().is_listed || (x.impl().is_leaf && x.grad().defined()))) {
    fail(
        "{0}=: got a parameter, which the model would not see change; write x.copy_from(x {0} y) to update it, or "
        "x = x {0} y for a new tensor",
        op);
  }
  return x;
}

}  // namespace norma
