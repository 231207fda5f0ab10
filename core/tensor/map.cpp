#include "core/tensor/map.hpp"

#include "core/tensor/fingerprint.hpp"
#include "core/tensor/layout.hpp"

namespace norma::detail {

void map_into(const View& out, MapOp op, DType compute, std::initializer_list<MapInput> inputs) {
  backend::Map job{.op = op, .compute = backend::wide_dtype(compute), .rank = 0, .count = out.shape.numel()};
  if (job.count == 0) return;
  job.out.array = array_of(out);

  std::array<backend::Operand*, 4> operands = {&job.out};
  std::array<const View*, 4> views = {&out};
  int used = 1;
  backend::Operand* operand = job.in.data();
  for (const MapInput& input : inputs) {
    operand->value = input.value;
    if (input.tensor != nullptr) {
      operand->array = array_of(*input.tensor);
      views[used] = &input.tensor->impl();
      operands[used++] = operand;
      note_work(out, op, compute, *input.tensor);
    } else {
      note_work(out, op, compute, input.value);
    }
    ++operand;
  }

  // Sort the axes by the result's strides, the innermost first, and drop those of size 1.
  std::array<int, kMaxRank> axes = {};
  int rank = 0;
  for (int axis = out.shape.rank() - 1; axis >= 0; --axis) {
    if (out.size(axis) == 1) continue;
    int place = rank++;
    for (; place > 0 && out.strides[axes[place - 1]] > out.strides[axis]; --place) axes[place] = axes[place - 1];
    axes[place] = axis;
  }
  // Join the axes that every operand walks as one.
  for (const int axis : std::span(axes).first(rank)) {
    bool joins = job.rank > 0;
    for (int i = 0; i < used; ++i) {
      const int own_axis = axis - (out.shape.rank() - views[i]->shape.rank());
      auto& strides = operands[i]->strides;
      strides[job.rank] = own_axis < 0 || views[i]->size(own_axis) == 1 ? 0 : views[i]->strides[own_axis];
      joins = joins && strides[job.rank] == strides[job.rank - 1] * job.sizes[job.rank - 1];
    }
    if (joins) {
      job.sizes[job.rank - 1] *= out.size(axis);
    } else {
      job.sizes[job.rank++] = out.size(axis);
    }
  }
  if (job.rank == 0) job.sizes[job.rank++] = 1;
  backend::backend_of(out.storage->device).map(job);
}

Tensor map_like(const Tensor& like, MapOp op, std::initializer_list<MapInput> inputs) {
  Tensor out = empty_in(layout_of(like), like.shape(), like.options());
  map_into(out.impl(), op, like.dtype(), inputs);
  return out;
}

}  // namespace norma::detail
