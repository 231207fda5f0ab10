// Convolutions through oneDNN.
#include "core/cpu/kernels.hpp"

#ifndef NORMA_HAS_DNNL

bool norma::cpu::convolve(const Convolution& /*job*/) { return false; }

#else

#include <omp.h>

#include <dnnl.hpp>
#include <list>

#include "core/base/fail.hpp"
#include "core/base/locks.hpp"
#include "core/base/trace.hpp"

namespace norma::cpu {
namespace onednn {
namespace {

using Format = dnnl::memory::desc;
using Tag = dnnl::memory::format_tag;
using Type = dnnl::memory::data_type;

const dnnl::engine& engine() {
  static const auto& instance = *new dnnl::engine(dnnl::engine::kind::cpu, 0);
  return instance;
}

/// Has oneDNN choose a kernel for these tensors. Its C++ interface would ask each backward pass for a forward one.
dnnl::primitive_desc choose(const Convolution& job, const std::array<Format, 3>& formats, const Format& bias) {
  dnnl::primitive_attr options;
  options.set_scratchpad_mode(dnnl::scratchpad_mode::user);  // so that threads can share a primitive
  const dnnl_dims_t stride = {job.y.stride, job.x.stride}, padding = {job.y.padding, job.x.padding};
  const dnnl_dims_t gaps = {job.y.dilation - 1, job.x.dilation - 1};
  constexpr dnnl_alg_kind_t kDirect = dnnl_convolution_direct;  // Winograd's algorithm would spread a NaN
  using enum ConvolutionPass;
  dnnl_primitive_desc_t chosen = nullptr;
  // oneDNN 3 made a tensor's description a handle, and dropped the description of an operation.
#if DNNL_VERSION_MAJOR >= 3
  const auto *image = formats[0].get(), *weight = formats[1].get(), *result = formats[2].get();
  const dnnl_status_t status =
      job.pass == forward ? dnnl_convolution_forward_primitive_desc_create(
                                &chosen, engine().get(), dnnl_forward_training, kDirect, image, weight, bias.get(),
                                result, stride, gaps, padding, padding, options.get())
      : job.pass == input_grad
          ? dnnl_convolution_backward_data_primitive_desc_create(&chosen, engine().get(), kDirect, image, weight,
                                                                 result, stride, gaps, padding, padding, nullptr,
                                                                 options.get())
          : dnnl_convolution_backward_weights_primitive_desc_create(&chosen, engine().get(), kDirect, image, weight,
                                                                    nullptr, result, stride, gaps, padding, padding,
                                                                    nullptr, options.get());
#else
  const auto *image = &formats[0].data, *weight = &formats[1].data, *result = &formats[2].data;
  dnnl_convolution_desc_t pass;
  dnnl_status_t status =
      job.pass == forward
          ? dnnl_dilated_convolution_forward_desc_init(&pass, dnnl_forward_training, kDirect, image, weight, &bias.data,
                                                       result, stride, gaps, padding, padding)
      : job.pass == input_grad ? dnnl_dilated_convolution_backward_data_desc_init(&pass, kDirect, image, weight, result,
                                                                                  stride, gaps, padding, padding)
                               : dnnl_dilated_convolution_backward_weights_desc_init(
                                     &pass, kDirect, image, weight, nullptr, result, stride, gaps, padding, padding);
  if (status == dnnl_success)
    status = dnnl_primitive_desc_create(&chosen, &pass, options.get(), engine().get(), nullptr);
#endif
  dnnl::error::wrap_c_api(status, "found no kernel");
  dnnl::primitive_desc choice;
  choice.reset(chosen);
  return choice;
}

/// One pass for one geometry. The kernel has a blocked format of its own for the weight, and for images that are not
/// channels last, so those are reordered on their way in or out.
class Plan {
 public:
  /// Throws dnnl::error if oneDNN has no good kernel.
  explicit Plan(const Convolution& job)
      : written_(job.pass == ConvolutionPass::forward ? 2 : (job.pass == ConvolutionPass::input_grad ? 0 : 1)),
        bias_(job.bias ? Format({job.outputs}, Type::f32, Tag::x) : Format()) {
    const bool last = job.channels_last, grouped = job.groups > 1;
    std::array<dnnl::memory::dims, 3> sizes = {
        {{job.samples, job.channels, job.y.input, job.x.input},
         {job.outputs / job.groups, job.channels / job.groups, job.y.kernel, job.x.kernel},
         {job.samples, job.outputs, job.y.count, job.x.count}}};
    if (grouped) sizes[1].insert(sizes[1].begin(), job.groups);
    const Tag weight_tag = grouped ? (last ? Tag::gohwi : Tag::goihw) : (last ? Tag::ohwi : Tag::oihw);
    std::array<Format, 3> offered;
    for (int i = 0; i < 3; ++i) {
      const Type type = arrays_of(job)[i].dtype == DType::f32 ? Type::f32 : Type::bf16;
      tensors_[i].ours = {sizes[i], type, i == 1 ? weight_tag : (last ? Tag::nhwc : Tag::nchw)};
      offered[i] = {sizes[i], type, last && i != 1 ? Tag::nhwc : Tag::any};
    }
    const dnnl::primitive_desc choice = choose(job, offered, bias_);
    // Its plain loops and its own im2col are no faster than Norma's, which takes less memory.
    const std::string_view kernel = choice.impl_info_str();
    if (kernel.find("ref") != kernel.npos || kernel.find(":gemm") != kernel.npos || kernel.starts_with("gemm"))
      throw dnnl::error(dnnl_unimplemented, "found only a slow kernel");

    // Every pass but the forward one reads the result's gradient.
    const auto is_gradient = [&](int i) { return written_ != 2 && (i == written_ || i == 2); };
    for (int i = 0; i < 3; ++i) {
      Operand& tensor = tensors_[i];
      tensor.role = is_gradient(i) ? std::array{DNNL_ARG_DIFF_SRC, DNNL_ARG_DIFF_WEIGHTS, DNNL_ARG_DIFF_DST}[i]
                                   : std::array{DNNL_ARG_SRC, DNNL_ARG_WEIGHTS, DNNL_ARG_DST}[i];
      tensor.theirs = choice.query_md(dnnl::query::exec_arg_md, tensor.role);
      if (tensor.ours == tensor.theirs) continue;
      const auto [from, to] =
          i == written_ ? std::tie(tensor.theirs, tensor.ours) : std::tie(tensor.ours, tensor.theirs);
      tensor.reorder = dnnl::reorder::primitive_desc(engine(), from, engine(), to);
    }
    scratchpad_ = choice.scratchpad_desc();
    convolution_ = dnnl::primitive(choice);
  }

  void run(const Convolution& job) const {
    dnnl::stream stream(engine());
    std::unordered_map<int, dnnl::memory> arguments;
    std::vector<Scratch<std::byte> > held;
    const auto in_scratch = [&](const Format& format) {
      return dnnl::memory(format, engine(), held.emplace_back(int64_t(format.get_size())).data());
    };
    std::array<dnnl::memory, 3> ours;
    for (int i = 0; i < 3; ++i) {
      const Operand& tensor = tensors_[i];
      ours[i] = {tensor.ours, engine(), arrays_of(job)[i].data};
      arguments[tensor.role] = tensor.reorder ? in_scratch(tensor.theirs) : ours[i];
      if (tensor.reorder && i != written_) tensor.reorder.execute(stream, ours[i], arguments[tensor.role]);
    }
    if (job.bias) {
      auto* bias = static_cast<float*>((arguments[DNNL_ARG_BIAS] = in_scratch(bias_)).get_data_handle());
      for (int64_t i = 0; i < job.outputs; ++i) bias[i] = job.bias.load<float>(i);
    }
    if (const std::size_t bytes = scratchpad_.get_size(); bytes > 0) {
      arguments[DNNL_ARG_SCRATCHPAD] = in_scratch(scratchpad_);
      // Where an image is narrower than the stride, this kernel multiplies scratch that it has not written by zero.
      if (written_ == 1 && job.image.dtype == DType::bf16) std::fill_n(held.back().data(), bytes, std::byte{});
    }
    convolution_.execute(stream, arguments);
    const Operand& written = tensors_[written_];
    if (written.reorder) written.reorder.execute(stream, arguments[written.role], ours[written_]);
    stream.wait();
  }

 private:
  struct Operand {
    int role = 0;
    Format ours, theirs;
    dnnl::reorder reorder;  // null if the two are the same
  };

  static std::array<Array, 3> arrays_of(const Convolution& job) { return {job.image, job.weight, job.result}; }

  int written_;
  std::array<Operand, 3> tensors_;
  Format bias_, scratchpad_;
  dnnl::primitive convolution_;
};

std::shared_ptr<const Plan> plan_or_null(const Convolution& job) try {
  return std::make_shared<const Plan>(job);
} catch (const dnnl::error& error) {
  if (error.status == dnnl_out_of_memory) throw;
  return nullptr;
}

/// Keeps the plans that were used last, also those that found no kernel.
std::shared_ptr<const Plan> plan_for(const Convolution& job) {
  constexpr std::size_t kMostPlans = 512;
  using Key = std::array<int64_t, 19>;
  const Key key = {job.samples,          job.channels,      job.outputs,    job.groups,     job.y.input,
                   job.y.kernel,         job.y.stride,      job.y.padding,  job.y.dilation, job.x.input,
                   job.x.kernel,         job.x.stride,      job.x.padding,  job.x.dilation, int(job.pass),
                   int(job.image.dtype), job.channels_last, bool(job.bias), thread_count()};
  // oneDNN takes a lock of its own while it makes a primitive, which a fork must not find held either.
  const std::lock_guard lock(detail::mutex_of(detail::Lock::primitives));
  static auto& plans = *new std::list<std::pair<Key, std::shared_ptr<const Plan> > >;
  const auto found = std::find_if(plans.begin(), plans.end(), [&](const auto& entry) { return entry.first == key; });
  if (found != plans.end()) {
    plans.splice(plans.begin(), plans, found);
  } else {
    plans.emplace_front(key, plan_or_null(job));
    if (plans.size() > kMostPlans) plans.pop_back();
  }
  return plans.front().second;
}

/// A primitive divides its work when it is made, and counts on getting all the threads.
bool gets_whole_team() {
  return omp_in_parallel() == 0 && omp_get_dynamic() == 0 && omp_get_thread_limit() >= thread_count();
}

/// oneDNN's kernels index a sample with 32 bits, and expect a tap of every window to be in the image.
bool is_in_range(const Convolution& job) {
  double bytes = 4 * double(round_up(std::max(job.channels, job.outputs), 16));
  for (const WindowAxis& axis : {job.y, job.x}) {
    if (axis.padding >= axis.span() || axis.dilation > axis.input) return false;
    bytes *= double(std::max(axis.input + 2 * axis.padding, axis.stride));
  }
  return bytes < 0x1p31;
}

bool is_known_to_fail(const Convolution& job) {
  if (job.pass != ConvolutionPass::weight_grad) return false;
  // A strided 1x1 kernel gathers its pixels first, and overruns that buffer if their channels do not fill a vector.
  if (job.y.kernel * job.x.kernel == 1 && job.y.stride * job.x.stride > 1 && job.channels / job.groups < 16)
    return true;
  // oneDNN 2.6 gives wrong values for this one if the image is wide.
  return job.image.dtype == DType::bf16 && job.groups > 1 && job.y.dilation > 1;
}

/// The kernels compute 8 or 16 channels at once. With fewer to write, im2col is up to five times as fast.
bool fills_vectors(const Convolution& job) {
  constexpr int64_t kFewestChannels = 8;
  if (job.pass == ConvolutionPass::input_grad && job.channels < kFewestChannels) return false;
  return job.channels_last || job.outputs >= kFewestChannels;
}

}  // namespace
}  // namespace onednn

bool convolve(const Convolution& job) try {
  if (job.image.dtype != DType::f32 && job.image.dtype != DType::bf16) return false;
  if (!onednn::is_in_range(job) || onednn::is_known_to_fail(job) || !onednn::fills_vectors(job) ||
      !onednn::gets_whole_team())
    return false;
  const std::shared_ptr<const onednn::Plan> plan = onednn::plan_for(job);
  if (!plan) return false;
  plan->run(job);
  note_path("oneDNN");
  return true;
} catch (const dnnl::error& error) {
  if (error.status == dnnl_out_of_memory) throw OutOfMemory("convolution: oneDNN is out of memory");
  fail("convolution: oneDNN {}, with status {}", error.what(), int(error.status));
}

}  // namespace norma::cpu

#endif
