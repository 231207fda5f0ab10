// A convolution copies each window into a column, and multiplies the weight by the columns. It does so piece by
// piece, since the columns are as many times larger than x as the kernel has taps.
#include <climits>
#include <norma/create.hpp>
#include <norma/ops.hpp>

#include "core/autograd/tape.hpp"
#include "core/base/trace.hpp"
#include "core/ops/gemm.hpp"
#include "core/ops/sliding.hpp"
#include "core/tensor/map.hpp"

namespace norma {

using namespace detail;
using backend::WindowOp;

namespace {

/// Some samples, or some windows and groups of one.
struct Piece : Sliding {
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

/// Both passes, with x and the weight in the product's dtype. Nothing here is recorded.
class Convolution {
 public:
  Convolution(const Sliding& whole, int64_t outputs, int64_t groups)
      : whole_(whole), outputs_(outputs), groups_(groups), depth_(whole.channels * whole.y.kernel * whole.x.kernel) {}

  Tensor forward(const Tensor& x, const Tensor& weight, const Tensor& bias) const {
    Tensor y = empty(whole_.result(outputs_), x.options());
    each_piece(x.options(), [&](const Piece& piece) {
      const Tensor target = piece.part_of(as_results(y));
      const Tensor sums = product(as_matrices(weight, piece), columns_of(x, piece)).reshape(target.shape());
      if (!bias.defined()) return map_into(target.impl(), MapOp::copy, y.dtype(), {sums});
      map_into(target.impl(), MapOp::add, y.dtype(),
               {sums, piece.groups_of(bias, 0).reshape({target.size(0), 1, 1, 1})});
    });
    return y;
  }

  /// Adds to whichever of dx and dweight is defined. Both have the wide dtype.
  void backward(const Tensor& dy, const Tensor& x, const Tensor& weight, const Tensor& dx,
                const Tensor& dweight) const {
    each_piece(dy.options(), [&](const Piece& piece) {
      const Tensor rows = piece.part_of(as_results(dy)).reshape({piece.groups, outputs_ / groups_, piece.columns()});
      if (dweight.defined()) {
        const Tensor total = as_matrices(dweight, piece);
        map_into(total.impl(), MapOp::add, total.dtype(), {total, product(rows, transposed(columns_of(x, piece)))});
      }
      if (dx.defined())
        piece.run(WindowOp::col2im, piece.planes_of(as_images(dx)),
                  product(transposed(as_matrices(weight, piece)), rows));
    });
  }

  Tensor as_results(const Tensor& y) const {
    return y.reshape({whole_.samples, outputs_, whole_.y.count, whole_.x.count});
  }

 private:
  Tensor as_images(const Tensor& x) const {
    return x.reshape({whole_.samples, whole_.channels, whole_.y.input, whole_.x.input});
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
    piece.run(WindowOp::im2col, piece.planes_of(as_images(x)), columns);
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

Sliding describe(std::string_view op, int axes, const Tensor& x, const Tensor& weight, const Tensor& bias,
                 const Conv2dOptions& options) {
  if (weight.rank() != axes + 2) {
    fail("{}: weight has shape {}, but needs [out, in / groups, {}]", op, weight.shape(),
         axes == 1 ? "kernel" : "kernel height, kernel width");
  }
  const Sliding sliding(op, x, axes, {weight.size(-2), weight.size(-1)}, options);
  const int64_t groups = options.groups, outputs = weight.size(0);
  if (groups < 1 || outputs % groups != 0 || sliding.channels % groups != 0) {
    fail("{}: groups is {}, but needs to divide x's {} channels and the weight's {} outputs", op, groups,
         sliding.channels, outputs);
  }
  if (weight.size(1) != sliding.channels / groups) {
    fail("{}: x has shape {} and weight {}, but with groups = {} the weight needs {} on axis 1", op, x.shape(),
         weight.shape(), groups, sliding.channels / groups);
  }
  if (std::max(outputs, weight.shape().with(0, 1).numel()) > INT_MAX) {
    fail("{}: weight has shape {}, but needs fewer than 2^31 outputs, and values for each", op, weight.shape());
  }
  check_bias(op, bias, weight, x);
  return sliding;
}

Tensor convolve(std::string_view op, int axes, const Tensor& x, const Tensor& weight, const Tensor& bias,
                const Conv2dOptions& options) {
  const backend::Trace trace(op);
  const DType dtype = common_dtype(op, "weight", weight, x);
  const Convolution convolution(describe(op, axes, x, weight, bias, options), weight.size(0), options.groups);
  const Tensor input = packed(x, dtype).detach();
  const Tensor filters = packed(weight, dtype).detach();
  Tensor y = convolution.forward(input, filters, bias.defined() ? bias.detach() : bias);
  if (!is_recorded(x, weight, bias)) return y;
  return record_one(op, std::move(y), {x, weight, bias},
                    [convolution, shapes = std::array{x.shape(), weight.shape()},
                     input = save(is_recorded(weight) ? input : Tensor()),
                     filters = save(is_recorded(x) ? filters : Tensor())](const BackwardContext& context) {
                      const Tensor dy = packed(context.grads[0]);
                      std::vector<Tensor> grads(3);
                      for (const int i : {0, 1}) {
                        if (context.needs(i))
                          grads[i] = zeros(shapes[i], {backend::wide_dtype(dy.dtype()), dy.device()});
                      }
                      if (context.needs(0) || context.needs(1))
                        convolution.backward(dy, input.get(), filters.get(), grads[0], grads[1]);
                      if (context.needs(2)) grads[2] = sum(convolution.as_results(dy), {0, 2, 3});
                      return grads;
                    });
}

}  // namespace

Tensor conv1d(const Tensor& x, const Tensor& weight, const Tensor& bias, const Conv1dOptions& options) {
  return convolve("conv1d", 1, x, weight, bias, {options.stride, options.padding, options.dilation, options.groups});
}

Tensor conv2d(const Tensor& x, const Tensor& weight, const Tensor& bias, const Conv2dOptions& options) {
  return convolve("conv2d", 2, x, weight, bias, options);
}

}  // namespace norma
