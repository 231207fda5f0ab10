#include <climits>

#include "core/backend/lengths.hpp"
#include "core/backend/map.hpp"
#include "cuda/cudnn/cudnn.hpp"
#include "cuda/cudnn/plan.hpp"
#include "cuda/runtime/jobs.hpp"

namespace norma::gpu::cudnn {
namespace {

enum ConvolutionOperand { kImage, kWeight, kResult };

int64_t elements_of(const GraphOperand& operand) { return operand.sizes[0] * operand.strides[0]; }

bool is_full_f32(const Convolution& job) { return job.image.dtype == DType::f32 && !is_tf32_allowed(); }

template <class Attributes>
Attributes window_attributes(const Convolution& job) {
  return Attributes()
      .set_padding({job.y.padding, job.x.padding})
      .set_stride({job.y.stride, job.x.stride})
      .set_dilation({job.y.dilation, job.x.dilation});
}

void describe_convolution(const GraphBuilder& builder, const Convolution& job) {
  using namespace fe::graph;
  fe::graph::Graph& graph = builder.graph;
  const auto in = [&](int operand) { return builder.input(operand); };
  if (job.pass == ConvolutionPass::forward) {
    builder.output(kResult, graph.conv_fprop(in(kImage), in(kWeight), window_attributes<Conv_fprop_attributes>(job)));
  } else if (job.pass == ConvolutionPass::input_grad) {
    builder.output(kImage, graph.conv_dgrad(in(kResult), in(kWeight), window_attributes<Conv_dgrad_attributes>(job)));
  } else {
    builder.output(kWeight, graph.conv_wgrad(in(kResult), in(kImage), window_attributes<Conv_wgrad_attributes>(job)));
  }
}

GraphJob convolution_graph(const Convolution& job) {
  using Note = fe::NumericalNote_t;
  const auto operand = [&](Array values, const std::array<int64_t, 4>& sizes) {
    const auto [count, channels, height, width] = sizes;
    const int64_t all = channels * height * width;
    if (job.channels_last) return GraphOperand{values, sizes, {all, 1, width * channels, channels}};
    return GraphOperand{values, sizes, {all, height * width, width, 1}};
  };
  GraphJob graph{.operands = {operand(job.image, {job.samples, job.channels, job.y.input, job.x.input}),
                              operand(job.weight, {job.outputs, job.channels / job.groups, job.y.kernel, job.x.kernel}),
                              operand(job.result, {job.samples, job.outputs, job.y.count, job.x.count})},
                 .settings = {static_cast<int64_t>(job.pass), job.y.padding, job.x.padding, job.y.stride, job.x.stride,
                              job.y.dilation, job.x.dilation},
                 .describe = [&job](const GraphBuilder& builder) { describe_convolution(builder, job); },
                 // FFT and Winograd lose digits, and spread a NaN to windows that do not hold it.
                 .refused = {Note::DOWN_CONVERT_INPUTS, Note::REDUCED_PRECISION_REDUCTION, Note::FFT, Note::WINOGRAD,
                             Note::WINOGRAD_TILE_4x4, Note::WINOGRAD_TILE_6x6, Note::WINOGRAD_TILE_13x13}};
  if (is_full_f32(job)) graph.refused.push_back(Note::TENSOR_CORE);
  return graph;
}

void add_bias(Queue& queue, const Convolution& job) {
  const int64_t positions = job.y.count * job.x.count;
  const int64_t inner = job.channels_last ? job.outputs : positions, middle = job.outputs * positions / inner;
  const Operand result{job.result, {1, inner, inner * middle}};
  map(queue, {.op = MapOp::add,
              .rank = 3,
              .sizes = {inner, middle, job.samples},
              .count = inner * middle * job.samples,
              .out = result,
              .in = {result, {job.bias, {job.channels_last ? 1 : 0, job.channels_last ? 0 : 1, 0}}}});
}

bool suits_cudnn(const Convolution& job) {
  // Sequences come in many lengths, and each would need plans of its own.
  const auto is_planned = [](int64_t length) { return planned_length(length) == length; };
  if (job.y.input == 1 && !is_planned(job.x.input) && !is_planned(job.x.count)) return false;
  // Without tensor cores, the deterministic engines for a weight's gradient use Winograd, or are slower than im2col.
  // f16 has too little range for that gradient, and cuDNN 9.19 may write wrong numbers if it is asked for f32 instead.
  if (job.pass == ConvolutionPass::weight_grad && (is_full_f32(job) || job.image.dtype == DType::f16)) return false;
  return job.image.dtype != DType::f64;
}

/// A network's first convolution has too few channels for tensor cores. Channels last, a row of its kernel lies in one
/// piece, so it can stand as the channels of a kernel that is one pixel wide. This gives their number, or 0.
int unfolded_channels(const Convolution& job) {
  const int64_t row = job.x.kernel * job.channels, width = round_up(row, 32);
  const int64_t elements = job.samples * job.y.input * job.x.count * width;
  const bool gains = job.pass != ConvolutionPass::input_grad && job.channels <= 4 && width <= 64 &&
                     row > (job.pass == ConvolutionPass::forward ? 8 : 16) &&
                     job.y.input * width <= 4 * job.y.count * job.outputs;
  const bool can = job.channels_last && job.groups == 1 && job.x.dilation == 1 && size_of(job.image.dtype) == 2 &&
                   std::max(elements, (job.x.input + 2 * job.x.padding) * job.channels) < INT_MAX / 2;
  return gains && can ? static_cast<int>(width) : 0;
}

}  // namespace

bool convolve(Queue& queue, const Convolution& given) {
  if (!suits_cudnn(given) || version() == 0) return false;
  Convolution job = given;
  const int64_t kernel_rows = job.outputs * job.y.kernel, row = job.x.kernel * job.channels / job.groups;
  const int width = unfolded_channels(job), channels = static_cast<int>(job.channels);
  if (width > 0) {
    job.image = unfold_rows(queue, job.image, job.samples * job.y.input, job.x, channels, width);
    const WindowAxis whole_row{job.x.kernel, job.x.kernel, 1, 0, 1, 0, 1};
    if (job.pass == ConvolutionPass::forward)
      job.weight = unfold_rows(queue, job.weight, kernel_rows, whole_row, channels, width);
    job.x = {job.x.count, 1, 1, 0, 1, 0, job.x.count};
    job.channels = width;
  }
  // bf16 has the range of f32, so a weight's gradient can be widened afterwards.
  const bool widens = job.weight.dtype != job.image.dtype;
  const int64_t pitch = std::max<int64_t>(row, width);
  if (widens) job.weight = {queue.scratch<BF16>(kernel_rows * pitch), DType::bf16};

  const GraphJob graph = convolution_graph(job);
  for (const GraphOperand& operand : graph.operands) {
    if (!are_aligned(16, operand.values.data) || elements_of(operand) > INT_MAX) return false;
  }
  if (!run_graph(queue, graph)) return false;
  if (job.bias) add_bias(queue, job);
  if (widens)
    map(queue, width > 0 ? copy_rows(job.weight, pitch, kernel_rows, row, given.weight)
                         : copy_rows(job.weight, 0, 1, kernel_rows * row, given.weight));
  return true;
}

}  // namespace norma::gpu::cudnn
