// Without a library, a convolution copies each window into a column, and multiplies the weight by the columns. It does
// so piece by piece, since the columns are as many times larger than x as the kernel has taps.
#include <norma/create.hpp>

#include "core/base/path.hpp"
#include "core/ops/conv.hpp"
#include "core/ops/gemm.hpp"
#include "core/tensor/map.hpp"

namespace norma::detail {
namespace {

using backend::WindowOp;

/// Some samples, or some windows and groups of one.
struct ColumnPiece : Sliding {
  int64_t all_groups;
  int64_t first_sample = 0, first_group = 0, groups = all_groups;

  int64_t columns() const { return samples * y.count * x.count; }
  Tensor groups_of(const Tensor& tensor, int axis) const {
    const int64_t each = tensor.size(axis) / all_groups;
    return tensor.slice(axis, first_group * each, (first_group + groups) * each);
  }
  Tensor planes_of(const Tensor& images) const {
    return groups_of(images.slice(0, first_sample, first_sample + samples), 1);
  }
  /// Its part of the result or of dy, in the order of a product's rows and columns.
  Tensor part_of(const Tensor& images) const {
    return planes_of(images).slice(2, y.first, y.first + y.count).slice(3, x.first, x.first + x.count).transpose(0, 1);
  }
};

/// The three passes, on tensors of four axes. The image and the weight are contiguous.
class Im2col {
  using Piece = ColumnPiece;

 public:
  explicit Im2col(const Convolution& whole)
      : whole_(whole),
        outputs_(whole.outputs),
        groups_(whole.groups),
        depth_(whole.channels * whole.y.kernel * whole.x.kernel) {}

  void forward(const Tensor& x, const Tensor& weight, const Tensor& bias, const Tensor& y) const {
    each_piece(x.options(), [&](const Piece& piece) {
      const Tensor target = piece.part_of(y);
      const Tensor sums = product(as_matrices(weight, piece), columns_of(x, piece)).reshape(target.shape());
      if (!bias.defined()) return map_into(target.impl(), MapOp::copy, y.dtype(), {sums});
      map_into(target.impl(), MapOp::add, y.dtype(),
               {sums, piece.groups_of(bias, 0).reshape({target.size(0), 1, 1, 1})});
    });
  }

  void add_input_grad(const Tensor& dx, const Tensor& weight, const Tensor& dy) const {
    each_piece(dy.options(), [&](const Piece& piece) {
      piece.run(WindowOp::col2im, piece.planes_of(dx),
                product(transposed(as_matrices(weight, piece)), rows_of(dy, piece)));
    });
  }

  void add_weight_grad(const Tensor& x, const Tensor& dweight, const Tensor& dy) const {
    each_piece(dy.options(), [&](const Piece& piece) {
      const Tensor total = as_matrices(dweight, piece);
      map_into(total.impl(), MapOp::add, total.dtype(),
               {total, product(rows_of(dy, piece), transposed(columns_of(x, piece)))});
    });
  }

 private:
  Tensor rows_of(const Tensor& dy, const Piece& piece) const {
    return piece.part_of(dy).reshape({piece.groups, outputs_ / groups_, piece.columns()});
  }
  Tensor as_matrices(const Tensor& weight, const Piece& piece) const {
    return piece.groups_of(weight.reshape({groups_, outputs_ / groups_, depth_ / groups_}), 0);
  }

  static Tensor product(const Tensor& a, const Tensor& b) {
    GemmGroup gemms(a.dtype(), a.device());
    Tensor result = gemms.add(a, b, {}, backend::wide_dtype(a.dtype()));
    gemms.run();
    return result;
  }

  Tensor columns_of(const Tensor& x, const Piece& piece) const {
    Tensor columns = empty({piece.groups, depth_ / groups_, piece.columns()}, x.options());
    if (piece.y.padding > 0 || piece.x.padding > 0) columns.fill(0);
    piece.run(WindowOp::im2col, piece.planes_of(x), columns);
    return columns;
  }

  /// The columns of one group that fit a piece. A CPU's piece stays in its caches, and a GPU's fills the device.
  int64_t room(const TensorOptions& options) const {
    const int64_t bytes = options.device.is_cuda() ? 128 << 20 : 2 << 20;
    return bytes / ((depth_ + outputs_) / groups_ * size_of(backend::wide_dtype(options.dtype)));
  }

  template <class Work>
  void each_piece(const TensorOptions& options, Work work) const {
    if (whole_.samples == 0 || outputs_ == 0) return;
    // A large weight is read again for each piece, so there a piece has more columns than fit, and fewer groups.
    constexpr int64_t kFewestGroups = 4;  // for threads to share
    const int64_t most = std::max(room(options) / groups_, std::min<int64_t>(2 * outputs_ / groups_, 1024));
    const int64_t across = backend::even_share(whole_.x.count, most);
    const int64_t down = backend::even_share(whole_.y.count, most / whole_.x.count);
    const int64_t samples = backend::even_share(whole_.samples, most / whole_.x.count / whole_.y.count);
    const int64_t groups =
        samples > 1 ? groups_ : backend::even_share(groups_, std::max(room(options) / (down * across), kFewestGroups));
    Piece piece{whole_, groups_};
    for (; piece.first_sample < whole_.samples; piece.first_sample += samples) {
      piece.samples = std::min(samples, whole_.samples - piece.first_sample);
      for (piece.y.first = 0; piece.y.first < whole_.y.count; piece.y.first += down) {
        piece.y.count = std::min(down, whole_.y.count - piece.y.first);
        for (piece.x.first = 0; piece.x.first < whole_.x.count; piece.x.first += across) {
          piece.x.count = std::min(across, whole_.x.count - piece.x.first);
          for (piece.first_group = 0; piece.first_group < groups_; piece.first_group += groups) {
            piece.groups = std::min(groups, groups_ - piece.first_group);
            piece.channels = whole_.channels / groups_ * piece.groups;
            work(piece);
          }
        }
      }
    }
  }

  Sliding whole_;
  int64_t outputs_, groups_;
  int64_t depth_;  // the rows of the columns, over all groups
};

}  // namespace

Tensor convolve_by_im2col(const Convolution& convolution, int written, const Operands& operands, const Tensor& bias) {
  note_path("im2col");
  const Im2col im2col(convolution);
  Operands read;
  for (const int i : others_than(written))
    read[i] = convolution.with_four_axes(i == kResult ? operands[i] : packed(operands[i]));
  const Device device = operands[others_than(written)[0]].device();
  const Shape shape = convolution.shape_of(written);
  if (written == kResult) {
    Tensor y = empty_in(convolution.layout, shape, {convolution.dtype, device});
    im2col.forward(read[kImage], read[kWeight], bias.defined() ? bias.detach() : bias, convolution.with_four_axes(y));
    return y;
  }
  Tensor total = zeros(shape, {backend::wide_dtype(convolution.dtype), device});
  if (written == kImage) {
    im2col.add_input_grad(convolution.with_four_axes(total), read[kWeight], read[kResult]);
  } else {
    im2col.add_weight_grad(read[kImage], convolution.with_four_axes(total), read[kResult]);
  }
  return total;
}

}  // namespace norma::detail
