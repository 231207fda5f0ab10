// Convolutions through oneDNN, by its C interface, which compiles much faster than its C++ one.
#include "core/cpu/kernels.hpp"

#ifndef NORMA_HAS_DNNL

bool norma::cpu::convolve(const Convolution& /*job*/) { return false; }

#else

#include <dnnl.h>
#include <omp.h>

#include <list>

#include "core/base/fail.hpp"
#include "core/base/locks.hpp"
#include "core/base/trace.hpp"

namespace norma::cpu {
namespace onednn {
namespace {

void check(dnnl_status_t status) {
  if (status == dnnl_out_of_memory) throw OutOfMemory("convolution: oneDNN is out of memory");
  if (status != dnnl_success) fail("convolution: oneDNN failed with status {}", int(status));
}

template <class T, dnnl_status_t (*Destroy)(T*)>
struct Owned {
  Owned() = default;
  Owned(const Owned&) = delete;
  Owned& operator=(const Owned&) = delete;
  ~Owned() {
    if (handle != nullptr) Destroy(handle);
  }
  T* handle = nullptr;
};
using Choice = Owned<dnnl_primitive_desc, dnnl_primitive_desc_destroy>;
using Primitive = Owned<dnnl_primitive, dnnl_primitive_destroy>;

dnnl_engine_t engine() {
  static dnnl_engine* const instance = [] {
    dnnl_engine_t made = nullptr;
    check(dnnl_engine_create(&made, dnnl_cpu, 0));
    return made;
  }();
  return instance;
}

// oneDNN 3 made a tensor's description a handle, and dropped the description of an operation.
#if DNNL_VERSION_MAJOR >= 3
using Description = const_dnnl_memory_desc_t;
struct Format : Owned<dnnl_memory_desc, dnnl_memory_desc_destroy> {
  void set(std::span<const dnnl_dim_t> sizes, dnnl_data_type_t type, dnnl_format_tag_t tag) {
    check(dnnl_memory_desc_create_with_tag(&handle, int(sizes.size()), sizes.data(), type, tag));
  }
  Description get() const { return handle; }
};
#else
using Description = const dnnl_memory_desc_t*;
struct Format {
  void set(std::span<const dnnl_dim_t> sizes, dnnl_data_type_t type, dnnl_format_tag_t tag) {
    check(dnnl_memory_desc_init_by_tag(&description, int(sizes.size()), sizes.data(), type, tag));
  }
  Description get() const { return &description; }
  dnnl_memory_desc_t description = {};
};
#endif

/// Has oneDNN choose a kernel for these tensors. `bias` may be null.
bool choose(Choice& choice, const Convolution& job, Description image, Description weight, Description result,
            Description bias) {
  Owned<dnnl_primitive_attr, dnnl_primitive_attr_destroy> options;
  check(dnnl_primitive_attr_create(&options.handle));
  // With scratch memory of ours, threads can share a primitive.
  check(dnnl_primitive_attr_set_scratchpad_mode(options.handle, dnnl_scratchpad_mode_user));
  const dnnl_dims_t stride = {job.y.stride, job.x.stride}, padding = {job.y.padding, job.x.padding};
  const dnnl_dims_t gaps = {job.y.dilation - 1, job.x.dilation - 1};
  constexpr dnnl_alg_kind_t kDirect = dnnl_convolution_direct;  // Winograd's algorithm would spread a NaN
  using enum ConvolutionPass;
#if DNNL_VERSION_MAJOR >= 3
  const dnnl_status_t status =
      job.pass == forward ? dnnl_convolution_forward_primitive_desc_create(
                                &choice.handle, engine(), dnnl_forward_training, kDirect, image, weight, bias, result,
                                stride, gaps, padding, padding, options.handle)
      : job.pass == input_grad
          ? dnnl_convolution_backward_data_primitive_desc_create(&choice.handle, engine(), kDirect, image, weight,
                                                                 result, stride, gaps, padding, padding, nullptr,
                                                                 options.handle)
          : dnnl_convolution_backward_weights_primitive_desc_create(&choice.handle, engine(), kDirect, image, weight,
                                                                    nullptr, result, stride, gaps, padding, padding,
                                                                    nullptr, options.handle);
#else
  dnnl_convolution_desc_t pass;
  dnnl_status_t status =
      job.pass == forward
          ? dnnl_dilated_convolution_forward_desc_init(&pass, dnnl_forward_training, kDirect, image, weight, bias,
                                                       result, stride, gaps, padding, padding)
      : job.pass == input_grad ? dnnl_dilated_convolution_backward_data_desc_init(&pass, kDirect, image, weight, result,
                                                                                  stride, gaps, padding, padding)
                               : dnnl_dilated_convolution_backward_weights_desc_init(
                                     &pass, kDirect, image, weight, nullptr, result, stride, gaps, padding, padding);
  if (status == dnnl_success)
    status = dnnl_primitive_desc_create(&choice.handle, &pass, options.handle, engine(), nullptr);
#endif
  if (status != dnnl_success) return false;
  const char* name = nullptr;
  check(dnnl_primitive_desc_query(choice.handle, dnnl_query_impl_info_str, 0, static_cast<void*>(&name)));
  // Its plain loops and its own im2col are no faster than Norma's, which takes less memory.
  const std::string_view kernel = name;
  return kernel.find("ref") == std::string_view::npos && kernel.find(":gemm") == std::string_view::npos &&
         !kernel.starts_with("gemm");
}

struct Argument {
  int role;
  Description description;
  void* data;
};

void execute(const Primitive& primitive, std::span<const Argument> arguments) {
  std::array<Owned<dnnl_memory, dnnl_memory_destroy>, 5> memories;
  std::array<dnnl_exec_arg_t, 5> bound = {};
  int count = 0;
  for (const Argument& argument : arguments) {
    if (argument.data == nullptr) continue;
    check(dnnl_memory_create(&memories[count].handle, argument.description, engine(), argument.data));
    bound[count] = {argument.role, memories[count].handle};
    ++count;
  }
  Owned<dnnl_stream, dnnl_stream_destroy> stream;
  check(dnnl_stream_create(&stream.handle, engine(), dnnl_stream_default_flags));
  check(dnnl_primitive_execute(primitive.handle, stream.handle, count, bound.data()));
  check(dnnl_stream_wait(stream.handle));
}

/// One pass for one geometry. The kernel has a blocked format of its own for the weight, and for images that are not
/// channels last, so those are reordered on their way in or out.
class Plan {
 public:
  explicit Plan(const Convolution& job)
      : written_(job.pass == ConvolutionPass::forward ? 2 : (job.pass == ConvolutionPass::input_grad ? 0 : 1)) {
    const bool last = job.channels_last, grouped = job.groups > 1;
    const dnnl_dims_t image = {job.samples, job.channels, job.y.input, job.x.input};
    const dnnl_dims_t result = {job.samples, job.outputs, job.y.count, job.x.count};
    const dnnl_dims_t weight = {job.groups, job.outputs / job.groups, job.channels / job.groups, job.y.kernel,
                                job.x.kernel};
    const std::array<std::span<const dnnl_dim_t>, 3> sizes = {
        {{image, 4}, {weight + (grouped ? 0 : 1), weight + 5}, {result, 4}}};
    const dnnl_format_tag_t weight_tag = grouped ? (last ? dnnl_gohwi : dnnl_goihw) : (last ? dnnl_ohwi : dnnl_oihw);
    std::array<Format, 3> offered;
    for (int i = 0; i < 3; ++i) {
      const dnnl_data_type_t type = arrays_of(job)[i].dtype == DType::f32 ? dnnl_f32 : dnnl_bf16;
      tensors_[i].ours.set(sizes[i], type, i == 1 ? weight_tag : (last ? dnnl_nhwc : dnnl_nchw));
      offered[i].set(sizes[i], type, last && i != 1 ? dnnl_nhwc : dnnl_format_tag_any);
    }
    const dnnl_dims_t outputs = {job.outputs};
    bias_.set({outputs, 1}, dnnl_f32, dnnl_x);
    if (!choose(choice_, job, offered[0].get(), offered[1].get(), offered[2].get(), job.bias ? bias_.get() : nullptr))
      return;

    // Every pass but the forward one reads the result's gradient.
    const auto is_gradient = [&](int i) { return written_ != 2 && (i == written_ || i == 2); };
    for (int i = 0; i < 3; ++i) {
      Operand& tensor = tensors_[i];
      tensor.role = is_gradient(i) ? std::array{DNNL_ARG_DIFF_SRC, DNNL_ARG_DIFF_WEIGHTS, DNNL_ARG_DIFF_DST}[i]
                                   : std::array{DNNL_ARG_SRC, DNNL_ARG_WEIGHTS, DNNL_ARG_DST}[i];
      tensor.theirs = dnnl_primitive_desc_query_md(choice_.handle, dnnl_query_exec_arg_md, tensor.role);
      if (dnnl_memory_desc_equal(tensor.ours.get(), tensor.theirs) != 0) continue;
      const Description from = i == written_ ? tensor.theirs : tensor.ours.get();
      const Description to = i == written_ ? tensor.ours.get() : tensor.theirs;
      Choice reorder;
      if (dnnl_reorder_primitive_desc_create(&reorder.handle, from, engine(), to, engine(), nullptr) != dnnl_success)
        return;
      check(dnnl_primitive_create(&tensor.reorder.handle, reorder.handle));
    }
    if (dnnl_primitive_create(&convolution_.handle, choice_.handle) == dnnl_out_of_memory) check(dnnl_out_of_memory);
  }

  bool has_kernel() const { return convolution_.handle != nullptr; }

  void run(const Convolution& job) const {
    const std::array<Array, 3> arrays = arrays_of(job);
    std::array<Scratch<std::byte>, 3> copies;
    std::array<Argument, 5> arguments = {};
    for (int i = 0; i < 3; ++i) {
      const Operand& tensor = tensors_[i];
      arguments[i] = {tensor.role, tensor.theirs, arrays[i].data};
      if (tensor.reorder.handle == nullptr) continue;
      copies[i] = Scratch<std::byte>(int64_t(dnnl_memory_desc_get_size(tensor.theirs)));
      arguments[i].data = copies[i].data();
      if (i == written_) continue;
      execute(tensor.reorder,
              {{{DNNL_ARG_FROM, tensor.ours.get(), arrays[i].data}, {DNNL_ARG_TO, tensor.theirs, copies[i].data()}}});
    }
    const Scratch<float> bias = job.bias ? Scratch<float>(job.outputs) : Scratch<float>();
    for (int64_t i = 0; job.bias && i < job.outputs; ++i) bias.data()[i] = job.bias.load<float>(i);
    arguments[3] = {DNNL_ARG_BIAS, bias_.get(), bias.data()};
    const Description pad = dnnl_primitive_desc_query_md(choice_.handle, dnnl_query_scratchpad_md, 0);
    const auto bytes = int64_t(dnnl_memory_desc_get_size(pad));
    const Scratch<std::byte> scratch = bytes > 0 ? Scratch<std::byte>(bytes) : Scratch<std::byte>();
    arguments[4] = {DNNL_ARG_SCRATCHPAD, pad, scratch.data()};
    // Where an image is narrower than the stride, this kernel multiplies scratch that it has not written by zero.
    if (written_ == 1 && job.image.dtype == DType::bf16) std::fill_n(scratch.data(), bytes, std::byte{});
    execute(convolution_, arguments);
    if (const Operand& tensor = tensors_[written_]; tensor.reorder.handle != nullptr) {
      execute(tensor.reorder, {{{DNNL_ARG_FROM, tensor.theirs, copies[written_].data()},
                                {DNNL_ARG_TO, tensor.ours.get(), arrays[written_].data}}});
    }
  }

 private:
  struct Operand {
    int role = 0;
    Format ours;
    Description theirs = nullptr;  // belongs to choice_
    Primitive reorder;             // null if the two are the same
  };

  static std::array<Array, 3> arrays_of(const Convolution& job) { return {job.image, job.weight, job.result}; }

  int written_;
  std::array<Operand, 3> tensors_;
  Format bias_;
  Choice choice_;
  Primitive convolution_;
};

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
    plans.emplace_front(key, std::make_shared<const Plan>(job));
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

bool convolve(const Convolution& job) {
  if (job.image.dtype != DType::f32 && job.image.dtype != DType::bf16) return false;
  if (!onednn::is_in_range(job) || onednn::is_known_to_fail(job) || !onednn::fills_vectors(job) ||
      !onednn::gets_whole_team())
    return false;
  const std::shared_ptr<const onednn::Plan> plan = onednn::plan_for(job);
  if (!plan->has_kernel()) return false;
  plan->run(job);
  note_path("oneDNN");
  return true;
}

}  // namespace norma::cpu

#endif
