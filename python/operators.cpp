// The operators norma::norm_forward and norma::norm_backward, which run norma::kernels on PyTorch's tensors.
// norma_torch/_operator.py describes their arguments and results, and gives them their shapes and gradients.
#include <torch/csrc/stable/library.h>

#include <algorithm>
#include <map>
#include <norma/create.hpp>
#include <norma/error.hpp>

#include "core/norm/buffers.hpp"
#include "core/norm/describe.hpp"
#include "python/tensors.hpp"

namespace norma::pytorch {
namespace {

using namespace kernels;
using OptionalTensor = std::optional<TorchTensor>;
using OptionalType = std::optional<ScalarType>;
using TorchTensors = std::vector<TorchTensor>;

enum class Kind { layer_norm, rms_norm, l2_norm, normalize, weight_norm, group_norm, batch_norm };
constexpr std::array<std::string_view, 7> kNames = {"layer_norm",  "rms_norm",   "l2_norm",   "normalize",
                                                    "weight_norm", "group_norm", "batch_norm"};

Kind kind_named(const std::string& name) {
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
      : options_(options),
        x_(x),
        scope_(device_of(x)),
        layout_(options.channels_last ? Layout::channels_last : Layout::row_major),
        shape_(shape_of(x, layout_)),
        padding_mask_(input(padding_mask)) {
    // With its channels last, a batch is a list of positions.
    if (options.kind == Kind::batch_norm && options.channels_last) shape_ = {shape_.with(-1, 1).numel(), shape_[-1]};
    buffers_ = cached_sizes(dtype_of(x_dtype));
  }

  TorchTensors forward(const OptionalTensor& given_weight, const OptionalTensor& given_bias,
                       const OptionalTensor& given_residual, ScalarType out_dtype, bool moments) {
    const Tensor x = input_like_x(x_), weight = input(given_weight), bias = input(given_bias);
    const Tensor residual = given_residual ? input(given_residual, kAlignment) : Tensor();
    refuse_unused("residual", residual.defined(), is_row_norm());
    refuse_unused("request for moments", moments, is_grouped());
    check_parameters(weight, bias);

    detail::NormCall call = describe({x, weight, bias, residual});
    const Tensor y = result_like_x(out_dtype);
    const Tensor sum = residual.defined() ? result_like_x(x_.scalar_type()) : Tensor();
    const Tensor mean = moments ? result_for_each_group(call.norm) : Tensor();
    const Tensor variance = moments ? result_for_each_group(call.norm) : Tensor();
    const Tensor stats = result({buffers_.stats}, ScalarType::Byte);
    kernels::forward(std::move(call), Rows::contiguous, {y, sum}, stats, workspace());
    if (moments) write_moments(describe({x}), stats, mean, variance);
    return std::move(results_);
  }

  /// `needs` says which of dx, dweight and dbias are returned.
  TorchTensors backward(const TorchTensor& given_dy, const OptionalTensor& given_dsum,
                        const OptionalTensor& given_weight, const OptionalTensor& given_bias,
                        const TorchTensor& given_stats, ScalarType x_dtype, std::array<bool, 3> needs) {
    const Tensor x = input_like_x(x_), dy = input_like_x(given_dy), dsum = input(given_dsum, kAlignment);
    const Tensor weight = input(given_weight), bias = input(given_bias), stats = input(given_stats, kAlignment);
    refuse_unused("dsum", dsum.defined(), is_row_norm());
    check_parameters(weight, bias);
    const auto gradient = [&](bool is_needed, const OptionalTensor& parameter) {
      return is_needed ? result(parameter.value().sizes(), parameter->scalar_type()) : Tensor();
    };
    const RowNormGrads grads = {needs[0] ? result_like_x(x_dtype) : Tensor(), gradient(needs[1], given_weight),
                                gradient(needs[2], given_bias)};
    kernels::backward(describe({x, weight, bias}), Rows::contiguous, {dy, dsum}, stats, grads, workspace());
    return std::move(results_);
  }

 private:
  static constexpr int kAlignment = 16;

  bool is_row_norm() const { return options_.kind == Kind::layer_norm || options_.kind == Kind::rms_norm; }
  bool is_grouped() const { return options_.kind == Kind::group_norm || options_.kind == Kind::batch_norm; }
  Weight takes_weight() const {
    if (options_.kind == Kind::l2_norm || options_.kind == Kind::normalize) return Weight::never;
    return options_.kind == Kind::weight_norm ? Weight::always : Weight::optional;
  }

  static void refuse_unused(const char* name, bool is_given, bool is_used) {
    if (is_given && !is_used)
      throw Error(std::string("norma::norm: got a ") + name + ", but this kind of norm takes none");
  }
  void check_parameters(const Tensor& weight, const Tensor& bias) const {
    refuse_unused("bias", bias.defined(), options_.kind == Kind::layer_norm || is_grouped());
    refuse_unused("weight", weight.defined(), takes_weight() != Weight::never);
    refuse_unused("padding_mask", padding_mask_.defined(), options_.kind == Kind::group_norm);
    if (takes_weight() == Weight::always && !weight.defined()) {
      throw Error("weight_norm: g is undefined, but needs to be a tensor");
    }
  }

  detail::NormCall describe(const detail::NormInputs& inputs) const {
    const auto& [kind, sizes, eps, out_type, weight_offset, memory_efficient, channels_last, zero_padding, silu] =
        options_;
    const std::string_view name = kNames.at(static_cast<int>(kind));
    const DType out_dtype = dtype_of(out_type);
    const int64_t first_size = sizes.empty() ? 0 : sizes[0];
    const int dim = static_cast<int>(first_size);
    const Activation activation = silu ? Activation::silu : Activation::none;
    switch (kind) {
      case Kind::layer_norm:
      case Kind::rms_norm:
        return describe_row_norm(name, kind == Kind::layer_norm ? backend::Centre::mean : backend::Centre::zero, inputs,
                                 sizes, {eps, weight_offset, out_dtype, memory_efficient});
      case Kind::l2_norm:
      case Kind::normalize:
        return detail::describe_l2_norm(
            name, kind == Kind::l2_norm ? backend::Divisor::length : backend::Divisor::clamped_length, inputs.x,
            {dim, eps, out_dtype});
      case Kind::weight_norm:
        return detail::describe_weight_norm(name, inputs.x, inputs.weight,
                                            {sizes.empty() ? std::nullopt : std::optional(dim)});
      case Kind::group_norm:
        return describe_group_norm(name, inputs, first_size,
                                   {eps, padding_mask_, zero_padding, channels_last, activation});
      case Kind::batch_norm:
        break;
    }
    detail::NormCall call = describe_batch_norm(name, inputs, {}, {}, {.eps = eps, .activation = activation});
    call.is_plain = true;  // so that its scratch is the workspace, which PyTorch's allocator knows of
    return call;
  }

  /// Finding the sizes plans hundreds of launches, so each thread remembers them.
  BufferSizes cached_sizes(DType dtype) {
    const Options& options = options_;
    constexpr std::size_t kMostEntries = 4096;
    thread_local std::map<std::vector<int64_t>, BufferSizes> known;
    const Device device = device_of(x_);
    std::vector<int64_t> key = {static_cast<int64_t>(options.kind),
                                device.is_cuda() ? device.index() : -1,
                                static_cast<int64_t>(dtype),
                                static_cast<int64_t>(options.out_dtype),
                                options.weight_offset != 0,
                                options.memory_efficient,
                                options.channels_last,
                                options.zero_padding,
                                options.silu,
                                padding_mask_.defined(),
                                shape_.rank()};
    key.insert(key.end(), shape_.begin(), shape_.end());
    key.insert(key.end(), options.sizes.begin(), options.sizes.end());
    if (const auto found = known.find(key); found != known.end()) return found->second;
    if (known.size() == kMostEntries) known.clear();
    alignas(kAlignment) static const char never_read = 0;
    const BufferSizes sizes = sizes_of(describe({from_blob(&never_read, shape_, {dtype, device})}), takes_weight(),
                                       is_row_norm() ? Residual::optional : Residual::never);
    return known[std::move(key)] = sizes;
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
  Tensor result_for_each_group(const backend::Norm& norm) {
    const bool is_double = x_.scalar_type() == ScalarType::Double;
    return result({norm.samples, norm.groups}, is_double ? ScalarType::Double : ScalarType::Float);
  }

  const Options& options_;
  const TorchTensor& x_;
  DeviceScope scope_;
  Layout layout_;
  Shape shape_;  // x's, as Norma sees it
  TorchTensors borrowed_, results_;
  Tensor padding_mask_;
  BufferSizes buffers_ = {};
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
