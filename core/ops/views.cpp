// The differentiable methods of Tensor, and cat.
#include "core/ops/views.hpp"

#include <algorithm>
#include <norma/ops.hpp>

#include "core/autograd/tape.hpp"
#include "core/base/trace.hpp"
#include "core/ops/broadcast.hpp"

namespace norma {

using namespace detail;

namespace {

/// A view of x, whose axis 1 is innermost or has one element, that keeps its channels last.
Tensor marked_channels_last(const Tensor& x) {
  if (layout_of(x) == Layout::channels_last) return x;
  View view = x.impl();
  view.keeps_channels_last = true;
  if (view.size(1) <= 1 || x.numel() == 0) view.strides[1] = 1;
  return record_unary("channels_last", make_tensor(std::move(view)), x, [](const Tensor& dy) { return dy; });
}

Shape with_inferred_size(const Shape& shape, const Shape& from) {
  const auto* unknown = std::find(shape.begin(), shape.end(), -1);
  const auto axis = static_cast<int>(unknown - shape.begin());
  const Shape known = unknown == shape.end() ? shape : shape.with(axis, 1);
  if (std::all_of(known.begin(), known.end(), [](int64_t size) { return size >= 0; })) {
    const int64_t count = known.numel();
    if (unknown == shape.end() && count == from.numel()) return shape;
    if (unknown != shape.end() && count > 0 && from.numel() % count == 0) return shape.with(axis, from.numel() / count);
  }
  fail("reshape: got {}, but shape {} needs one of {} elements, with at most one size of -1", shape, from,
       from.numel());
}

}  // namespace

// The tape converts each gradient to its input's dtype.
Tensor detail::recorded_copy(std::string_view name, Layout layout, const Tensor& x, const TensorOptions& options) {
  const backend::Trace trace(name);
  return record_unary(name, copy_in(layout, x, options), x,
                      [device = x.device()](const Tensor& dy) { return dy.to(device); });
}

Tensor detail::with_channels_last(const Tensor& x) {
  return x.stride(1) <= 1 ? marked_channels_last(x) : x.channels_last();
}

Tensor detail::recorded_channels_to_back(const Tensor& x) {
  return record_unary("permute", channels_to_back(x), x, recorded_channels_to_front);
}

Tensor detail::recorded_channels_to_front(const Tensor& x) {
  return record_unary("permute", channels_to_front(x), x, recorded_channels_to_back);
}

View detail::broadcast_view(std::string_view op, const Tensor& tensor, const Shape& shape) {
  const View& source = tensor.impl();
  if (!broadcasts_to(source.shape, shape))
    fail("{}: got shape {}, but needs one that broadcasts to {}", op, source.shape, shape);
  View view{source.storage, source.dtype, shape, {}, source.offset};
  const int extra = shape.rank() - tensor.rank();
  view.keeps_channels_last = extra == 0 && layout_of(tensor) == Layout::channels_last;
  for (int axis = 0; axis < tensor.rank(); ++axis)
    view.strides[axis + extra] = source.size(axis) == 1 ? 0 : source.strides[axis];
  return view;
}

Tensor Tensor::to(DType dtype) const {
  return dtype == this->dtype() ? *this : recorded_copy("to", layout_of(*this), *this, {dtype, device()});
}

Tensor Tensor::to(Device device) const {
  return device == this->device() ? *this : recorded_copy("to", layout_of(*this), *this, {dtype(), device});
}

Tensor Tensor::clone() const { return recorded_copy("clone", Layout::row_major, *this, options()); }
Tensor Tensor::contiguous() const { return is_contiguous() ? *this : clone(); }

bool Tensor::is_channels_last() const { return has_layout(*this, Layout::channels_last); }

Tensor Tensor::channels_last() const {
  if (rank() < 3) return contiguous();
  return is_channels_last() ? marked_channels_last(*this)
                            : recorded_copy("channels_last", Layout::channels_last, *this, options());
}

Tensor Tensor::reshape(const Shape& shape) const {
  const Shape target = with_inferred_size(shape, impl().shape);
  View view = packed(*this).impl();
  view.shape = target;
  view.strides = contiguous_strides(target);
  view.keeps_channels_last = false;
  return record_unary("reshape", make_tensor(std::move(view)), *this,
                      [original = impl().shape](const Tensor& dy) { return dy.reshape(original); });
}

Tensor Tensor::permute(const Axes& axes) const {
  View view = impl();
  view.shape = {};
  std::vector<int> inverse(rank(), -1);
  for (const int given : axes) {
    const int axis = checked_axis("permute", given, shape());
    if (inverse[axis] >= 0) break;
    inverse[axis] = view.shape.rank();
    view.strides[view.shape.rank()] = stride(axis);
    view.shape.push_back(size(axis));
  }
  if (axes.size() != rank() || view.shape.rank() != rank()) {
    fail("permute: got axes [{}], but shape {} needs each of its axes once", fmt::join(axes, ", "), shape());
  }
  return record_unary("permute", make_tensor(std::move(view)), *this,
                      [inverse](const Tensor& dy) { return dy.permute(inverse); });
}

Tensor Tensor::transpose(int a, int b) const {
  a = checked_axis("transpose", a, shape());
  b = checked_axis("transpose", b, shape());
  View view = impl();
  view.shape = view.shape.with(a, size(b)).with(b, size(a));
  std::swap(view.strides[a], view.strides[b]);
  return record_unary("transpose", make_tensor(std::move(view)), *this,
                      [a, b](const Tensor& dy) { return dy.transpose(a, b); });
}

Tensor Tensor::slice(int axis, int64_t begin, int64_t end, int64_t step) const {
  axis = checked_axis("slice", axis, shape());
  if (step < 1) fail("slice: got step {}, but needs 1 or more", step);
  const int64_t length = size(axis);
  const auto bound = [&](int64_t index) { return std::clamp<int64_t>(index < 0 ? index + length : index, 0, length); };
  const int64_t first = bound(begin);
  const int64_t count = bound(end) > first ? (bound(end) - first - 1) / step + 1 : 0;
  const Slice slice = {axis, count > 0 ? first : 0, count > 0 ? first + (count - 1) * step + 1 : 0,
                       count > 1 ? step : 1};
  TapeImpl* tape = count > 0 && numel() > 0 ? recording_tape() : nullptr;
  Tensor result =
      record_unary("slice", make_tensor(slice_view(*this, slice)), tape != nullptr ? tape->sliceable(*this) : *this,
                   [slice, whole = shape(), layout = layout_of(*this)](const Tensor& dy) {
                     return joined(whole, layout, {{slice}, {dy}});
                   });
  if (tape != nullptr) tape->note_slice(result, slice);
  return result;
}

Tensor Tensor::expand(const Shape& shape) const {
  Shape target = shape;
  for (int axis = -std::min(rank(), shape.rank()); axis < 0; ++axis) {
    if (shape[axis] == -1) target = target.with(axis, size(axis));
  }
  target.numel();  // refuses negative sizes and overflow
  return record_unary("expand", make_tensor(broadcast_view("expand", *this, target)), *this,
                      [original = impl().shape](const Tensor& dy) { return sum_to(dy, original); });
}

Tensor cat(const std::vector<Tensor>& parts, int axis) {
  const backend::Trace trace("cat");
  if (parts.empty()) fail("cat: got no tensors, but needs at least one");
  require_defined("cat", "a part", parts[0]);
  axis = checked_axis("cat", axis, parts[0].shape());
  DType dtype = parts[0].dtype();
  Layout layout = Layout::row_major;
  std::vector<int64_t> bounds = {0};
  for (const Tensor& part : parts) {
    require_same_device("cat", "a part", part, parts[0]);
    if (part.rank() != parts[0].rank() || part.shape().with(axis, 0) != parts[0].shape().with(axis, 0)) {
      fail("cat: got shapes {} and {}, but they may differ only on axis {}", parts[0].shape(), part.shape(), axis);
    }
    if (part.size(axis) > std::numeric_limits<int64_t>::max() - bounds.back()) {
      fail("cat: the size of axis {} overflows; it needs to be below 2^63", axis);
    }
    dtype = promote(dtype, part.dtype());
    if (layout_of(part) == Layout::channels_last) layout = Layout::channels_last;
    bounds.push_back(bounds.back() + part.size(axis));
  }
  Tensor result = empty_in(layout, parts[0].shape().with(axis, bounds.back()), {dtype, parts[0].device()});
  for (std::size_t i = 0; i < parts.size(); ++i) result.slice(axis, bounds[i], bounds[i + 1]).copy_from(parts[i]);
  return record(
      "cat", std::move(result), parts,
      [axis, bounds](const Tensor& dy) {
        std::vector<Tensor> grads;
        for (std::size_t i = 0; i + 1 < bounds.size(); ++i) grads.push_back(dy.slice(axis, bounds[i], bounds[i + 1]));
        return grads;
      },
      kTwiceDifferentiable);
}

}  // namespace norma
