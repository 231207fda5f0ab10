// Element-wise work: its description, and each operation's formula for both back ends.
#pragma once

#include <array>
#include <norma/shape.hpp>

#include "core/backend/math.hpp"

namespace norma::backend {

// A `_grad` operation maps dy and its function's inputs to the gradient of the first.
// clang-format off
enum class MapOp {
  copy, add, subtract, multiply, negate, abs, relu, less, less_equal, equal, not_equal, where,
  divide, pow, exp, log, sqrt, sin, cos, tanh, sigmoid, silu, gelu, gelu_tanh, squared_error,
  abs_grad, relu_grad, pow_grad, exp_grad, log_grad, sqrt_grad, sin_grad, cos_grad, tanh_grad, sigmoid_grad,
  silu_grad, gelu_grad, gelu_tanh_grad, squared_error_grad,
};
// clang-format on

/// What the back ends need to know of an operation, beside its formula.
struct MapTraits {
  int inputs = 0;
  bool takes_integers = false, gives_boolean = false;
  bool is_cheap = false;  // it takes about one instruction, so memory alone sets its speed
};

/// The switch has no default, so the compiler names an operation that lacks a row.
constexpr MapTraits traits_of(MapOp op) {
  // clang-format off
  switch (op) {
    case MapOp::copy: case MapOp::negate: case MapOp::abs: case MapOp::relu:
      return {.inputs = 1, .takes_integers = true, .is_cheap = true};
    case MapOp::add: case MapOp::subtract: case MapOp::multiply:
      return {.inputs = 2, .takes_integers = true, .is_cheap = true};
    case MapOp::less: case MapOp::less_equal: case MapOp::equal: case MapOp::not_equal:
      return {.inputs = 2, .takes_integers = true, .gives_boolean = true, .is_cheap = true};
    case MapOp::where:
      return {.inputs = 3, .takes_integers = true, .is_cheap = true};
    case MapOp::divide:
      return {.inputs = 2, .is_cheap = true};
    case MapOp::exp: case MapOp::log: case MapOp::sqrt: case MapOp::sin: case MapOp::cos: case MapOp::tanh:
    case MapOp::sigmoid: case MapOp::silu: case MapOp::gelu: case MapOp::gelu_tanh:
      return {.inputs = 1};
    case MapOp::pow: case MapOp::abs_grad: case MapOp::relu_grad: case MapOp::exp_grad: case MapOp::log_grad:
    case MapOp::sqrt_grad: case MapOp::sin_grad: case MapOp::cos_grad: case MapOp::tanh_grad:
    case MapOp::sigmoid_grad: case MapOp::silu_grad: case MapOp::gelu_grad: case MapOp::gelu_tanh_grad:
    case MapOp::squared_error:
      return {.inputs = 2};
    case MapOp::pow_grad: case MapOp::squared_error_grad:
      return {.inputs = 3};
  }
  // clang-format on
  return {};
}

/// The number of operations.
inline constexpr int kMapOps = [] {
  int count = 0;
  while (traits_of(static_cast<MapOp>(count)).inputs > 0) ++count;
  return count;
}();

/// Strided elements, or the constant `value` where there is no array.
struct Operand {
  Array array = {};
  std::array<int64_t, kMaxRank> strides = {};
  double value = 0;
};

/// out = op(in[0], in[1], in[2]), with every operand converted to and from `compute`: f64, f32 or i64.
struct Map {
  MapOp op = MapOp::copy;
  DType compute = DType::f32;
  int rank = 1;                              // at least 1
  std::array<int64_t, kMaxRank> sizes = {};  // innermost first, like the strides
  int64_t count = 0;
  Operand out;
  std::array<Operand, 3> in;
};

/// Copies `rows` runs of `columns` elements into contiguous memory. A pitch of 0 repeats one run.
inline Map copy_rows(Array from, int64_t pitch, int64_t rows, int64_t columns, Array to) {
  return {MapOp::copy,        wide_dtype(from.dtype), 2, {columns, rows}, rows * columns,
          {to, {1, columns}}, {{{from, {1, pitch}}}}};
}

/// An operation that has no formula here returns void, which does not compile.
template <MapOp Op, class A>
NORMA_INLINE auto formula(A a, A b, A c) {
  // Integers wrap around, which only unsigned arithmetic may do.
  using Ring = std::conditional_t<std::is_integral_v<A>, std::uint64_t, A>;
  if constexpr (Op == MapOp::copy) return a;
  if constexpr (Op == MapOp::add) return A(Ring(a) + Ring(b));
  if constexpr (Op == MapOp::subtract) return A(Ring(a) - Ring(b));
  if constexpr (Op == MapOp::multiply) return A(Ring(a) * Ring(b));
  if constexpr (Op == MapOp::negate) return A(-Ring(a));
  if constexpr (Op == MapOp::abs) return a <= 0 ? A(0 - Ring(a)) : a;
  if constexpr (Op == MapOp::relu) return a < 0 ? A{0} : a;
  if constexpr (Op == MapOp::less) return a < b ? A{1} : A{0};
  if constexpr (Op == MapOp::less_equal) return a <= b ? A{1} : A{0};
  if constexpr (Op == MapOp::equal) return a == b ? A{1} : A{0};
  if constexpr (Op == MapOp::not_equal) return a != b ? A{1} : A{0};
  if constexpr (Op == MapOp::where) return a != 0 ? b : c;
  if constexpr (Op == MapOp::divide) return a / b;
  if constexpr (Op == MapOp::pow) return b == 2 ? a * a : std::pow(a, b);
  if constexpr (Op == MapOp::exp) return math::exp(a);
  if constexpr (Op == MapOp::log) return std::log(a);
  if constexpr (Op == MapOp::sqrt) return std::sqrt(a);
  if constexpr (Op == MapOp::sin) return std::sin(a);
  if constexpr (Op == MapOp::cos) return std::cos(a);
  if constexpr (Op == MapOp::tanh) return math::tanh(a);
  if constexpr (Op == MapOp::sigmoid) return math::sigmoid(a);
  if constexpr (Op == MapOp::silu) return a * math::sigmoid(a);
  if constexpr (Op == MapOp::gelu) return a * math::normal_cdf(a);
  if constexpr (Op == MapOp::gelu_tanh) return a * math::sigmoid(math::gelu_logit(a));
  if constexpr (Op == MapOp::squared_error) return (a - b) * (a - b);
  if constexpr (Op == MapOp::abs_grad) return b > 0 ? a : (b < 0 ? -a : A{0});
  if constexpr (Op == MapOp::relu_grad) return b <= 0 ? A{0} : a;
  if constexpr (Op == MapOp::pow_grad) return c == 0 ? A{0} : a * c * (c == 2 ? b : std::pow(b, c - 1));
  if constexpr (Op == MapOp::exp_grad) return a * math::exp(b);
  if constexpr (Op == MapOp::log_grad) return a / b;
  if constexpr (Op == MapOp::sqrt_grad) return a / (2 * std::sqrt(b));
  if constexpr (Op == MapOp::sin_grad) return a * std::cos(b);
  if constexpr (Op == MapOp::cos_grad) return -a * std::sin(b);
  if constexpr (Op == MapOp::tanh_grad) return a * 4 * math::sigmoid_slope(2 * b);
  if constexpr (Op == MapOp::sigmoid_grad) return a * math::sigmoid_slope(b);
  if constexpr (Op == MapOp::silu_grad) return a * math::silu_slope(b, math::sigmoid(b));
  if constexpr (Op == MapOp::gelu_grad) return a * (math::normal_cdf(b) + b * math::normal_pdf(b));
  if constexpr (Op == MapOp::gelu_tanh_grad) return a * math::gelu_tanh_slope(b);
  if constexpr (Op == MapOp::squared_error_grad) return a * 2 * (b - c);
}

/// A GPU does not load the inputs that the traits leave out. No device sees them, so a wrong row fails on a CPU too.
template <MapOp Op, class A>
NORMA_INLINE A evaluate(A a, A b, A c) {
  constexpr int kInputs = traits_of(Op).inputs;
  return formula<Op>(a, kInputs > 1 ? b : A{0}, kInputs > 2 ? c : A{0});
}

/// Calls `visit` with `op` as a compile-time constant, so that the loop inside it has no branch on the op.
/// With an integer A, the op must be one that takes integers.
#ifdef __CUDACC__
#pragma nv_exec_check_disable
#endif
template <class A, int First = 0, int Last = kMapOps, class Visit>
NORMA_INLINE void with_op(MapOp op, Visit&& visit) {
  if constexpr (First + 1 == Last) {
    constexpr auto kOp = static_cast<MapOp>(First);
    if constexpr (!std::is_integral_v<A> || traits_of(kOp).takes_integers) visit(std::integral_constant<MapOp, kOp>{});
  } else if (constexpr int kMiddle = (First + Last) / 2; static_cast<int>(op) < kMiddle) {
    with_op<A, First, kMiddle>(op, visit);
  } else {
    with_op<A, kMiddle, Last>(op, visit);
  }
}

}  // namespace norma::backend
