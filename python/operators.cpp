// The operators norma::norm_forward and norma::norm_backward, which run norma::kernels on PyTorch's tensors.
// norma_torch/_operator.py describes their arguments and results, and gives them their shapes and gradients.
#include <torch/csrc/stable/library.h>

#include <algorithm>
#include <map>
#include <norma/create.hpp>
#include <norma/error.hpp>
#include <norma/kernels.hpp>

#include "python/tensors.hpp"

namespace norma::pytorch {
namespace {

using namespace kernels;
using OptionalTensor = std::optional<TorchTensor>;
using OptionalType = std::optional<ScalarType>;
using TorchTensors = std::vector<TorchTensor>;

enum class Kind { layer_norm, rms_norm, l2_norm, normalize, weight_norm, group_norm, batch_norm };

Kind kind_named(const std::string& name) {
  constexpr std::array<std::string_view, 7> kNames = {"layer_norm",  "rms_norm",   "l2_norm",   "normalize",
                                                      "weight_norm", "group_norm", "batch_norm"};
  const auto* found = std::find(kNames.begin(), kNames.end(), name);
  if (found == kNames.end()) throw Error("norma::norm: got the kind " + name + ", but needs the name of a norm");
  return static_cast<Kind>(found - kNames.begin());
}

/// The fields of `Options` in _operator.py.
struct Options {
  Kind kind;
  const std::vector<int64_t>& sizes;
  double eps;
  ScalarType out_dtype;
  double weight_offset;
  bool memory_efficient, channels_last, zero_padding, silu;
};

/// One pass of one norm. It keeps the tensors that Norma has borrowed alive.
class Call {
 public:
  /// `x` gives the shape and the device.
  Call(const Options& options, const TorchTensor& x, ScalarType x_dtype, const OptionalTensor& padding_mask)
      : kind_(options.kind),
        x_(x),
        scope_(device_of(x)),
        layout_(options.channels_last ? Layout::channels_last : Layout::row_major),
        shape_(shape_of(x, layout_)) {
    const DType out_dtype = dtype_of(options.out_dtype);
    const int64_t first_size = options.sizes.empty() ? 0 : options.sizes[0];
    if (is_row_norm()) normalized_shape_ = options.sizes;
    row_ = {options.eps, options.weight_offset, out_dtype, options.memory_efficient};
    l2_ = {static_cast<int>(first_size), options.eps, out_dtype};
    weight_ = {options.sizes.empty() ? std::nullopt : std::optional(l2_.dim)};
    groups_ = first_size;
    group_ = {options.eps, input(padding_mask), options.zero_padding, options.channels_last,
              options.silu ? Activation::silu : Activation::none};
    if (kind_ == Kind::batch_norm) treat_batch_as_one_sample();
    buffers_ = cached_sizes(options, dtype_of(x_dtype));
  }

  TorchTensors forward(const OptionalTensor& given_weight, const OptionalTensor& given_bias,
                       const OptionalTensor& given_residual, ScalarType out_dtype, bool moments) {
    const Tensor x = input_like_x(x_), weight = input(given_weight), bias = input(given_bias);
    const Tensor residual = given_residual ? input(given_residual, kAlignment) : Tensor();
    refuse_unused("bias", bias, kind_ == Kind::layer_norm || is_group_norm());
    refuse_unused("weight", weight, kind_ != Kind::l2_norm && kind_ != Kind::normalize);
    refuse_unused("residual", residual, is_row_norm());
    refuse_unused("padding_mask", group_.padding_mask, kind_ == Kind::group_norm);

    const Tensor y = result_like_x(out_dtype);
    const Tensor sum = residual.defined() ? result_like_x(x_.scalar_type()) : Tensor();
    const Tensor mean = moments ? result_for_each_group() : Tensor();
    const Tensor variance = moments ? result_for_each_group() : Tensor();
    const Tensor stats = result({buffers_.stats}, ScalarType::Byte), space = workspace();
    const Shape& sizes = normalized_shape_;
    if (kind_ == Kind::layer_norm && sum.defined()) {
      add_layer_norm_forward(x, residual, sizes, weight, bias, y, sum, stats, space, row_);
    } else if (kind_ == Kind::layer_norm) {
      layer_norm_forward(x, sizes, weight, bias, y, stats, space, row_);
    } else if (kind_ == Kind::rms_norm && sum.defined()) {
      add_rms_norm_forward(x, residual, sizes, weight, y, sum, stats, space, row_);
    } else if (kind_ == Kind::rms_norm) {
      rms_norm_forward(x, sizes, weight, y, stats, space, row_);
    } else if (kind_ == Kind::weight_norm) {
      weight_norm_forward(x, weight, y, stats, space, weight_);
    } else if (is_group_norm()) {
      group_norm_forward(x, groups_, weight, bias, y, stats, space, group_);
    } else {
      (kind_ == Kind::l2_norm ? l2_norm_forward : normalize_forward)(x, y, stats, space, l2_);
    }
    if (moments) group_norm_moments(x, groups_, stats, mean, variance, group_);
    return std::move(results_);
  }

  /// `needs` says which of dx, dweight and dbias are returned.
  TorchTensors backward(const TorchTensor& given_dy, const OptionalTensor& given_dsum,
                        const OptionalTensor& given_weight, const OptionalTensor& given_bias,
                        const TorchTensor& given_stats, ScalarType x_dtype, std::array<bool, 3> needs) {
    const Tensor x = input_like_x(x_), dy = input_like_x(given_dy), dsum = input(given_dsum, kAlignment);
    const Tensor weight = input(given_weight), bias = input(given_bias), stats = input(given_stats, kAlignment);
    const auto gradient = [&](bool is_needed, const OptionalTensor& parameter) {
      return is_needed ? result(parameter.value().sizes(), parameter->scalar_type()) : Tensor();
    };
    const RowNormGrads grads = {needs[0] ? result_like_x(x_dtype) : Tensor(), gradient(needs[1], given_weight),
                                gradient(needs[2], given_bias)};
    const Tensor space = workspace();
    if (kind_ == Kind::layer_norm) {
      add_layer_norm_backward(dy, dsum, x, normalized_shape_, weight, bias, stats, grads, space, row_);
    } else if (kind_ == Kind::rms_norm) {
      add_rms_norm_backward(dy, dsum, x, normalized_shape_, weight, stats, grads, space, row_);
    } else if (kind_ == Kind::weight_norm) {
      weight_norm_backward(dy, x, weight, stats, {grads.dx, grads.dweight}, space, weight_);
    } else if (is_group_norm()) {
      group_norm_backward(dy, x, groups_, weight, bias, stats, grads, space, group_);
    } else {
      (kind_ == Kind::l2_norm ? l2_norm_backward : normalize_backward)(dy, x, stats, grads.dx, space, l2_);
    }
    return std::move(results_);
  }

 private:
  static constexpr int kAlignment = 16;

  bool is_row_norm() const { return kind_ == Kind::layer_norm || kind_ == Kind::rms_norm; }
  bool is_group_norm() const { return kind_ == Kind::group_norm || kind_ == Kind::batch_norm; }

  static void refuse_unused(const std::string& name, const Tensor& tensor, bool is_used) {
    if (tensor.defined() && !is_used) throw Error("norma::norm: got a " + name + ", but this kind of norm takes none");
  }

  /// A channels-last GroupNorm with a group for each channel. In a row-major x, a channel's neighbouring positions
  /// count as the channels of its group.
  void treat_batch_as_one_sample() {
    const Shape shape = shape_of(x_);
    groups_ = std::max<int64_t>(shape[1], 1);
    shape_ = group_.channels_last ? Shape(1, shape.with(1, 1).numel(), shape[1])
                                  : Shape(1, shape[0], shape.with(0, 1).numel());
    group_.channels_last = true;
  }

  /// Finding the sizes plans hundreds of launches, so each thread remembers them.
  BufferSizes cached_sizes(const Options& options, DType dtype) {
    constexpr std::size_t kMostEntries = 4096;
    thread_local std::map<std::vector<int64_t>, BufferSizes> known;
    const Device device = device_of(x_);
    std::vector<int64_t> key = {static_cast<int64_t>(kind_),
                                device.is_cuda() ? device.index() : -1,
                                static_cast<int64_t>(dtype),
                                static_cast<int64_t>(options.out_dtype),
                                options.weight_offset != 0,
                                options.memory_efficient,
                                options.channels_last,
                                options.zero_padding,
                                options.silu,
                                group_.padding_mask.defined(),
                                groups_,
                                shape_.rank()};
    key.insert(key.end(), shape_.begin(), shape_.end());
    key.insert(key.end(), options.sizes.begin(), options.sizes.end());
    if (const auto found = known.find(key); found != known.end()) return found->second;
    if (known.size() == kMostEntries) known.clear();
    alignas(kAlignment) static const char never_read = 0;
    const BufferSizes sizes = sizes_for(from_blob(&never_read, shape_, {dtype, device}));
    return known[std::move(key)] = sizes;
  }

  BufferSizes sizes_for(const Tensor& x) const {
    if (kind_ == Kind::layer_norm) return layer_norm_sizes(x, normalized_shape_, row_);
    if (kind_ == Kind::rms_norm) return rms_norm_sizes(x, normalized_shape_, row_);
    if (kind_ == Kind::weight_norm) return weight_norm_sizes(x, weight_);
    return is_group_norm() ? group_norm_sizes(x, groups_, group_) : l2_norm_sizes(x, l2_);
  }

  Tensor input(const OptionalTensor& tensor, int alignment = 1) {
    if (!tensor) return {};
    const Shape shape = shape_of(*tensor);
    return borrow(borrowed_.emplace_back(packed(*tensor, Layout::row_major, alignment)), shape);
  }
  Tensor input_like_x(const TorchTensor& tensor) {
    if (!tensor.sizes().equals(x_.sizes())) throw Error("norma::norm_backward: dy needs to have x's shape");
    return borrow(borrowed_.emplace_back(packed(tensor, layout_, kAlignment)), shape_);
  }
  /// The CPU needs none for a pass that has its statistics.
  Tensor workspace() {
    if (!x_.is_cuda() || buffers_.workspace == 0) return {};
    workspace_ = gpu_scratch(buffers_.workspace);
    return from_blob(workspace_.get(), buffers_.workspace, {DType::u8, device_of(x_)});
  }

  Tensor result(torch::headeronly::IntHeaderOnlyArrayRef sizes, ScalarType dtype) {
    const TorchTensor& tensor = results_.emplace_back(allocate(x_, sizes, dtype));
    return borrow(tensor, shape_of(tensor));
  }
  Tensor result_like_x(ScalarType dtype) {
    return borrow(results_.emplace_back(allocate(x_, x_.sizes(), dtype, layout_)), shape_);
  }
  Tensor result_for_each_group() {
    const bool is_double = x_.scalar_type() == ScalarType::Double;
    return result({shape_[0], groups_}, is_double ? ScalarType::Double : ScalarType::Float);
  }

  Kind kind_;
  const TorchTensor& x_;
  DeviceScope scope_;
  Layout layout_;
  Shape shape_;  // x's, as Norma sees it
  Shape normalized_shape_;
  int64_t groups_ = 0;
  RowNormOptions row_;
  L2NormOptions l2_;
  WeightNormOptions weight_;
  GroupNormOptions group_;
  BufferSizes buffers_ = {};
  TorchTensors borrowed_, results_;
  Scratch workspace_ = {nullptr, nullptr};
};

TorchTensors norm_forward(const TorchTensor& x, const OptionalTensor& weight, const OptionalTensor& bias,
                          const OptionalTensor& residual, const OptionalTensor& padding_mask, const std::string& kind,
                          const std::vector<int64_t>& sizes, double eps, OptionalType out_type, double weight_offset,
                          bool memory_efficient, bool channels_last, bool zero_padding, bool silu, bool moments) {
  const ScalarType out_dtype = out_type.value_or(x.scalar_type());
  const Options options = {kind_named(kind), sizes,         eps,          out_dtype, weight_offset,
                           memory_efficient, channels_last, zero_padding, silu};
  return Call(options, x, x.scalar_type(), padding_mask).forward(weight, bias, residual, out_dtype, moments);
}

TorchTensors norm_backward(const TorchTensor& dy, const OptionalTensor& dsum, const TorchTensor& saved,
                           const OptionalTensor& weight, const OptionalTensor& bias, const OptionalTensor& padding_mask,
                           const TorchTensor& stats, OptionalType x_type, bool needs_dx, bool needs_dweight,
                           bool needs_dbias, const std::string& kind, const std::vector<int64_t>& sizes, double eps,
                           OptionalType out_type, double weight_offset, bool memory_efficient, bool channels_last,
                           bool zero_padding, bool silu, bool /*moments*/) {
  const ScalarType x_dtype = x_type.value_or(saved.scalar_type()), out_dtype = out_type.value_or(x_dtype);
  const Options options = {kind_named(kind), sizes,         eps,          out_dtype, weight_offset,
                           memory_efficient, channels_last, zero_padding, silu};
  return Call(options, saved, x_dtype, padding_mask)
      .backward(dy, dsum, weight, bias, stats, x_dtype, {needs_dx, needs_dweight, needs_dbias});
}

void implement(torch::stable::detail::StableLibrary& library) {
  library.impl("norm_forward", TORCH_BOX(&norm_forward));
  library.impl("norm_backward", TORCH_BOX(&norm_backward));
}

}  // namespace

STABLE_TORCH_LIBRARY(norma, library) {
  const std::string options_and_results =
      "str kind, SymInt[] sizes, float eps, ScalarType? out_dtype, float weight_offset, bool memory_efficient, "
      "bool channels_last, bool zero_padding, bool silu, bool moments) -> Tensor[]";
  for (const char* start :
       {"norm_forward(Tensor x, Tensor? weight, Tensor? bias, Tensor? residual, Tensor? padding_mask, ",
        "norm_backward(Tensor dy, Tensor? dsum, Tensor saved, Tensor? weight, Tensor? bias, Tensor? padding_mask, "
        "Tensor stats, ScalarType? x_dtype, bool needs_dx, bool needs_dweight, bool needs_dbias, "}) {
    library.def((start + options_and_results).c_str());
  }
}

STABLE_TORCH_LIBRARY_IMPL(norma, CPU, library) { implement(library); }
#if NORMA_HAS_CUDA
STABLE_TORCH_LIBRARY_IMPL(norma, CUDA, library) { implement(library); }
#endif

}  // namespace norma::pytorch
