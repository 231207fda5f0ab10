#include <utility>

#include "core/ops/compose.hpp"

namespace norma {

using namespace detail;
using backend::ReduceOp;

Reduction detail::describe_reduction(std::string_view op, const Shape& shape, const Axes& axes, bool keepdim) {
  std::array<bool, kMaxRank> reduced = {};
  for (const int axis : axes) {
    if (std::exchange(reduced[checked_axis(op, axis, shape)], true)) {
      fail("{}: got axes [{}], but needs each axis at most once", op, fmt::join(axes, ", "));
    }
  }
  Reduction reduction;
  for (int axis = 0; axis < shape.rank(); ++axis) {
    reduction.kept.push_back(reduced[axis] ? 1 : shape[axis]);
    if (keepdim || !reduced[axis]) reduction.result.push_back(reduction.kept[axis]);
    if (!reduced[axis]) continue;
    reduction.axes.push_back(axis);
    reduction.length *= shape[axis];
  }
  return reduction;
}

Axes detail::all_axes(const Tensor& x) {
  std::vector<int> axes;
  for (int axis = 0; x.defined() && axis < x.rank(); ++axis) axes.push_back(axis);
  return axes;
}

namespace {

/// The kernels reduce one run of neighbouring axes. This is the last of those with the most elements, as {first, last}.
std::pair<int, int> longest_run(const Shape& shape, const Shape& kept) {
  std::pair longest(0, -1);
  for (int first = 0, last = 0; last < shape.rank(); ++last) {
    if (kept[last] != 1) first = last + 1;
    const int64_t length = around(shape, first, last).length;
    if (length == 0) return {first, last};
    if (length >= around(shape, longest.first, longest.second).length) longest = {first, last};
  }
  return longest;
}

/// `kept` is x's shape with ones on the reduced axes.
void reduce_into(const Tensor& out, ReduceOp op, const Tensor& x, const Shape& kept, double divisor) {
  const auto [first, last] = longest_run(x.shape(), kept);
  Shape rest = x.shape();
  for (int axis = first; axis <= last; ++axis) rest = rest.with(axis, 1);
  const bool finishes = rest == kept;
  const Tensor source = packed(x);
  const Tensor result = finishes ? out : empty(rest, {backend::wide_dtype(x.dtype()), x.device()});
  if (result.numel() > 0) {
    backend_of(x).reduce(
        {op, around(x.shape(), first, last), array_of(source), array_of(result), finishes ? divisor : 1});
  }
  if (!finishes) reduce_into(out, op, result, kept, divisor);
}

Tensor run(ReduceOp op, const Tensor& x, const Reduction& reduction, DType dtype, double divisor = 1) {
  if (layout_of(x) == Layout::channels_last) {
    // Reduce it as it lies.
    const Shape kept = channels_to_back(reduction.kept);
    Tensor out = channels_to_front(run(op, channels_to_back(x), {{}, kept, kept}, dtype, divisor));
    return reduction.result == reduction.kept ? out : out.reshape(reduction.result);
  }
  Tensor out = empty(reduction.result, {dtype, x.device()});
  if (out.numel() > 0) reduce_into(out, op, x, reduction.kept, divisor);
  note_work(out.impl(), op, x, reduction.kept, divisor);
  return out;
}

Tensor total(std::string_view name, const Tensor& x, const Axes& axes, bool keepdim, bool average) {
  const backend::Trace trace(name);
  require_defined(name, "x", x);
  const Reduction reduction = describe_reduction(name, x.shape(), axes, keepdim);
  const double divisor = average ? static_cast<double>(reduction.length) : 1;
  const DType dtype = is_floating(x.dtype()) ? x.dtype() : (average ? DType::f32 : DType::i64);
  // A sum of i64 wraps around, which a mean must not.
  Tensor y = run(ReduceOp::sum, average && x.dtype() == DType::i64 ? x.to(DType::f64) : x, reduction, dtype, divisor);
  if (!is_recorded(x)) return y;
  return record_unary(name, std::move(y), x, [divisor, kept = reduction.kept, shape = x.shape()](const Tensor& dy) {
    return (divisor == 1 ? dy : dy / divisor).reshape(kept).expand(shape);
  });
}

Reduction describe_max(std::string_view op, const Tensor& x, const Axes& axes, bool keepdim) {
  require_defined(op, "x", x);
  Reduction reduction = describe_reduction(op, x.shape(), axes, keepdim);
  if (reduction.length == 0) fail("{}: got shape {}, but needs an element on each reduced axis", op, x.shape());
  return reduction;
}

}  // namespace

Tensor sum(const Tensor& x) { return sum(x, all_axes(x)); }
Tensor sum(const Tensor& x, const Axes& axes, bool keepdim) { return total("sum", x, axes, keepdim, false); }
Tensor mean(const Tensor& x) { return mean(x, all_axes(x)); }
Tensor mean(const Tensor& x, const Axes& axes, bool keepdim) { return total("mean", x, axes, keepdim, true); }
Tensor max(const Tensor& x) { return max(x, all_axes(x)); }

Tensor max(const Tensor& x, const Axes& axes, bool keepdim) {
  const backend::Trace trace("max");
  const Reduction reduction = describe_max("max", x, axes, keepdim);
  Tensor y = run(ReduceOp::max, x, reduction, x.dtype());
  if (!is_recorded(x)) return y;
  return record_unary("max", y, x, [reduction, saved_x = save(x), y = save(y)](const Tensor& dy) {
    const Tensor x = saved_x.get();
    const Tensor winners = eq(x, y.get().reshape(reduction.kept)) + ne(x, x);
    const Tensor share = dy.reshape(reduction.kept) / sum(winners, reduction.axes, true);
    return where(winners, share, 0);
  });
}

Tensor argmax(const Tensor& x, int axis) {
  const backend::Trace trace("argmax");
  return run(ReduceOp::argmax, x, describe_max("argmax", x, axis, false), DType::i64);
}

}  // namespace norma
