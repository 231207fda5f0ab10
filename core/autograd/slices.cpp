#include "core/autograd/slices.hpp"

#include <algorithm>
#include <norma/create.hpp>
#include <numeric>
#include <utility>

#include "core/autograd/tape.hpp"
#include "core/tensor/by_products.hpp"
#include "core/tensor/map.hpp"

namespace norma::detail {
namespace {

/// Dense strides for `shape` with the axes in the order of those of `part`, whose copy then needs no transposing.
Strides strides_ordered_as(const View& part, const Shape& shape) {
  std::vector<int> axes(shape.rank());
  std::iota(axes.rbegin(), axes.rend(), 0);
  if (std::ranges::any_of(axes, [&](int axis) { return part.strides[axis] == 0; })) return contiguous_strides(shape);
  std::ranges::stable_sort(axes, {}, [&](int axis) { return part.strides[axis]; });
  Strides strides = {};
  int64_t stride = 1;
  for (const int axis : axes) strides[axis] = std::exchange(stride, stride * shape[axis]);
  return strides;
}

View with_new_buffer(View view) {
  view.storage = empty(view.shape, {view.dtype, view.storage->device}).impl().storage;
  return view;
}

}  // namespace

View slice_view(const Tensor& tensor, const Slice& slice) {
  View view = tensor.impl();
  view.shape = view.shape.with(slice.axis, (slice.end - slice.begin + slice.step - 1) / slice.step);
  view.offset += slice.begin * view.strides[slice.axis];
  view.strides[slice.axis] *= slice.step;
  return view;
}

Tensor joined(const Shape& shape, Layout layout, const SliceGradients& gradients) {
  const auto& [slices, parts] = gradients;
  const DType dtype = parts.size() > 1 ? backend::wide_dtype(parts[0].dtype()) : parts[0].dtype();
  Tensor whole = empty_in(layout, shape, {dtype, parts[0].device()});
  map_into(whole.impl(), MapOp::copy, dtype, {0.0});
  for (std::size_t i = 0; i < parts.size(); ++i) {
    const Tensor place = make_tensor(slice_view(whole, slices[i]));
    map_into(place.impl(), MapOp::add, dtype, {place, parts[i]});
  }
  const auto backward = [all = slices](const Tensor& dy) {
    std::vector<Tensor> grads;
    grads.reserve(all.size());
    for (const Slice& slice : all) grads.push_back(dy.slice(slice.axis, slice.begin, slice.end, slice.step));
    return grads;
  };
  return record("slice", std::move(whole), parts, backward, kTwiceDifferentiable);
}

PartialGradient::PartialGradient(const Shape& shape, Layout layout, const Slice& slice, const Tensor& part)
    : written_(slice) {
  const View& given = part.impl();
  const Strides strides = layout == Layout::row_major ? strides_ordered_as(given, shape) : strides_in(layout, shape);
  View whole{given.storage, given.dtype, shape, strides};
  whole.keeps_channels_last = layout == Layout::channels_last;
  whole_ = make_tensor(whole);
  const auto& block = given.storage->block;
  if (block && std::cmp_equal(block->bytes, shape.numel() * size_of(given.dtype)) && is_in_place(slice, part)) return;
  whole_ = make_tensor(with_new_buffer(whole));
  map_into(slice_view(whole_, slice), MapOp::copy, part.dtype(), {part});
}

PartialGradient::PartialGradient(const Shape& shape, const TensorOptions& options, const Slice& next)
    : whole_(empty(shape, options)), written_{next.axis, next.begin, next.begin} {}

bool PartialGradient::is_in_place(const Slice& slice, const Tensor& part) const {
  const View place = slice_view(whole_, slice);
  const View& given = part.impl();
  bool is_there = given.storage == place.storage && given.offset == place.offset;
  for (int axis = 0; axis < part.rank(); ++axis) {
    is_there = is_there && (given.size(axis) == 1 || given.strides[axis] == place.strides[axis]);
  }
  return is_there;
}

bool PartialGradient::adjoins(const Slice& slice) const {
  return slice.step == 1 && slice.axis == written_.axis && (slice.end == written_.begin || slice.begin == written_.end);
}

void PartialGradient::own_the_buffer() {
  if (std::exchange(owns_buffer_, true)) return;
  if (whole_.is_sole_owner()) return drop_by_products(whole_);
  const Tensor written = make_tensor(slice_view(whole_, written_));
  whole_ = make_tensor(with_new_buffer(whole_.impl()));
  map_into(slice_view(whole_, written_), MapOp::copy, written.dtype(), {written});
}

void PartialGradient::grow_by(const Slice& slice) {
  written_ = {slice.axis, std::min(slice.begin, written_.begin), std::max(slice.end, written_.end)};
}

bool PartialGradient::extend(const Slice& slice, const Tensor& part) {
  if (!adjoins(slice)) return false;
  if (!is_in_place(slice, part)) {
    own_the_buffer();
    map_into(slice_view(whole_, slice), MapOp::copy, part.dtype(), {part});
  }
  grow_by(slice);
  return true;
}

Tensor PartialGradient::claim(const Slice& slice, Suits suits) {
  if (!adjoins(slice)) return {};
  own_the_buffer();
  Tensor place = make_tensor(slice_view(whole_, slice));
  if (!suits(place)) return {};
  grow_by(slice);
  return place;
}

Tensor PartialGradient::finish() && {
  const int axis = written_.axis;
  for (const Slice& rest : {Slice{axis, 0, written_.begin}, Slice{axis, written_.end, whole_.size(axis)}}) {
    if (rest.begin == rest.end) continue;
    own_the_buffer();
    map_into(slice_view(whole_, rest), MapOp::copy, whole_.dtype(), {0.0});
  }
  return std::move(whole_);
}

}  // namespace norma::detail
