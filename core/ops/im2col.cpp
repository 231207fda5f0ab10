// Without a library, a convolution copies each window into a column, and multiplies the weight by the columns. It does
// so piece by piece, since the columns are as many times larger than x as the kernel has taps.
#include <norma/create.hpp>
#include <norma/ops/indexing.hpp>

#include "core/base/trace.hpp"
#include "core/ops/conv.hpp"
#include "core/ops/gemm.hpp"
#include "core/tensor/map.hpp"

namespace norma::detail {
namespace {

using backend::WindowOp;

/// Some samples, or some windows and groups of one. Tensors have four axes, and the image and the weight are
/// contiguous.
struct ColumnPiece : Sliding {
  const Convolution& whole;
  int64_t first_sample = 0, first_group = 0, groups = whole.groups;
  // The sizes of one group's matrix of weights.
  int64_t outputs = whole.outputs / whole.groups, depth = whole.channels / whole.groups * y.kernel * x.kernel;

  int64_t columns() const { return samples * y.count * x.count; }
  Tensor groups_of(const Tensor& tensor, int axis) const {
    const int64_t each = tensor.size(axis) / whole.groups;
    return tensor.slice(axis, first_group * each, (first_group + groups) * each);
  }
  Tensor planes_of(const Tensor& images) const {
    return groups_of(images.slice(0, first_sample, first_sample + samples), 1);
  }
  /// Its part of the result or of dy, in the order of a product's rows and columns.
  Tensor part_of(const Tensor& images) const {
    return planes_of(images).slice(2, y.first, y.first + y.count).slice(3, x.first, x.first + x.count).transpose(0, 1);
  }
  Tensor rows_of(const Tensor& dy) const { return part_of(dy).reshape({groups, outputs, columns()}); }
  Tensor matrices_of(const Tensor& weight) const {
    return groups_of(weight.reshape({whole.groups, outputs, depth}), 0);
  }
  Tensor columns_of(const Tensor& image) const {
    Tensor copied = empty({groups, depth, columns()}, image.options());
    if (y.padding > 0 || x.padding > 0) copied.fill(0);
    run(WindowOp::im2col, planes_of(image), copied);
    return copied;
  }
};

/// A view of an image, a result or a weight that has a batch axis and a height. It is not recorded.
Tensor as_images(const Tensor& tensor, int axes) {
  const Tensor batch = tensor.rank() == axes + 1 ? ops::unsqueeze(tensor.detach(), 0) : tensor.detach();
  return axes == 1 ? ops::unsqueeze(batch, 2) : batch;
}

Tensor wide_product(const Tensor& a, const Tensor& b) {
  GemmGroup gemms(a.dtype(), a.device());
  Tensor result = gemms.add(a, b, {}, backend::wide_dtype(a.dtype()));
  gemms.run();
  return result;
}

/// Writes the piece's part of the result, or adds its share to the gradient of the image or of the weight.
void convolve_piece(const ColumnPiece& piece, int written, const Operands& operands, const Tensor& bias) {
  const auto& [x, weight, y] = operands;
  const Tensor matrices = piece.matrices_of(weight);
  if (written == kImage) {
    piece.run(WindowOp::col2im, piece.planes_of(x), wide_product(transposed(matrices), piece.rows_of(y)));
  } else if (written == kWeight) {
    map_into(matrices.impl(), MapOp::add, matrices.dtype(),
             {matrices, wide_product(piece.rows_of(y), transposed(piece.columns_of(x)))});
  } else {
    const Tensor target = piece.part_of(y), sums = wide_product(matrices, piece.columns_of(x)).reshape(target.shape());
    if (!bias.defined()) return map_into(target.impl(), MapOp::copy, y.dtype(), {sums});
    map_into(target.impl(), MapOp::add, y.dtype(), {sums, piece.groups_of(bias, 0).reshape({target.size(0), 1, 1, 1})});
  }
}

template <class Work>
void each_piece(const Convolution& whole, Device device, Work work) {
  if (whole.samples == 0 || whole.outputs == 0) return;
  ColumnPiece piece{whole, whole};
  // The columns of one group that fit a piece. A CPU's piece stays in its caches, and a GPU's fills the device.
  const int64_t bytes = device.is_cuda() ? 128 << 20 : 2 << 20;
  const int64_t room = bytes / ((piece.depth + piece.outputs) * size_of(backend::wide_dtype(whole.dtype)));
  // A large weight is read again for each piece, so there a piece has more columns than fit, and fewer groups.
  constexpr int64_t kFewestGroups = 4;  // for threads to share
  const int64_t most = std::max(room / whole.groups, std::min<int64_t>(2 * piece.outputs, 1024));
  const int64_t across = backend::even_share(whole.x.count, most);
  const int64_t down = backend::even_share(whole.y.count, most / whole.x.count);
  const int64_t samples = backend::even_share(whole.samples, most / whole.x.count / whole.y.count);
  const int64_t groups =
      samples > 1 ? whole.groups : backend::even_share(whole.groups, std::max(room / (down * across), kFewestGroups));
  for (; piece.first_sample < whole.samples; piece.first_sample += samples) {
    piece.samples = std::min(samples, whole.samples - piece.first_sample);
    for (piece.y.first = 0; piece.y.first < whole.y.count; piece.y.first += down) {
      piece.y.count = std::min(down, whole.y.count - piece.y.first);
      for (piece.x.first = 0; piece.x.first < whole.x.count; piece.x.first += across) {
        piece.x.count = std::min(across, whole.x.count - piece.x.first);
        for (piece.first_group = 0; piece.first_group < whole.groups; piece.first_group += groups) {
          piece.groups = std::min(groups, whole.groups - piece.first_group);
          piece.channels = whole.channels / whole.groups * piece.groups;
          work(piece);
        }
      }
    }
  }
}

}  // namespace

Tensor convolve_by_im2col(const Convolution& convolution, int written, const Operands& operands, const Tensor& bias) {
  backend::note_path("im2col");
  Operands views;
  for (const int i : others_than(written))
    views[i] = as_images(i == kResult ? operands[i] : packed(operands[i]), convolution.axes);
  const Device device = operands[others_than(written)[0]].device();
  const Shape shape = convolution.shape_of(written);
  Tensor out = written == kResult ? empty_in(convolution.layout, shape, {convolution.dtype, device})
                                  : zeros(shape, {backend::wide_dtype(convolution.dtype), device});
  views[written] = as_images(out, convolution.axes);
  const Tensor constant_bias = bias.defined() ? bias.detach() : bias;
  each_piece(convolution, device,
             [&](const ColumnPiece& piece) { convolve_piece(piece, written, views, constant_bias); });
  return out;
}

}  // namespace norma::detail
