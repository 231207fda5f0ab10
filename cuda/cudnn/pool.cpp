// Average pooling, through cuDNN's older interface, since the frontend has no backward pass for it. Max pooling stays
// with Norma's kernel: cuDNN finds the largest value again by comparing, and so gives a NaN no gradient.
#include <climits>

#include "core/base/path.hpp"
#include "cuda/cudnn/cudnn.hpp"
#include "cuda/cudnn/session.hpp"

namespace norma::gpu::cudnn {
namespace {

/// Null if cuDNN does not take these sizes.
std::shared_ptr<cudnnTensorStruct> describe_planes(const Windows& job, int64_t height, int64_t width) {
  constexpr std::array kTypes = {CUDNN_DATA_DOUBLE, CUDNN_DATA_FLOAT, CUDNN_DATA_HALF, CUDNN_DATA_BFLOAT16};
  cudnnTensorDescriptor_t made = nullptr;
  check_cudnn(NORMA_CUDNN(CreateTensorDescriptor)(&made));
  const std::shared_ptr<cudnnTensorStruct> planes(made, NORMA_CUDNN(DestroyTensorDescriptor));
  const cudnnStatus_t status =
      NORMA_CUDNN(SetTensor4dDescriptor)(made, job.channels_last ? CUDNN_TENSOR_NHWC : CUDNN_TENSOR_NCHW,
                                         kTypes.at(static_cast<std::size_t>(job.image.dtype)), int(job.samples),
                                         int(job.channels), int(height), int(width));
  return status == CUDNN_STATUS_SUCCESS ? planes : nullptr;
}

}  // namespace

bool pool(Queue& queue, const Windows& job) {
  const bool averages = job.op == WindowOp::mean || job.op == WindowOp::mean_grad;
  // Where windows overlap, cuDNN does not promise the same bits of a gradient in each run.
  const bool tiles = job.y.stride == job.y.kernel && job.x.stride == job.x.kernel;
  if (!averages || !tiles || job.image.dtype == DType::f64 || !job.is_small() || !is_available()) return false;

  const Session session(queue);
  const auto image = describe_planes(job, job.y.input, job.x.input);
  const auto windows = describe_planes(job, job.y.count, job.x.count);
  cudnnPoolingDescriptor_t pooling = nullptr;
  check_cudnn(NORMA_CUDNN(CreatePoolingDescriptor)(&pooling));
  const std::shared_ptr<cudnnPoolingStruct> owner(pooling, NORMA_CUDNN(DestroyPoolingDescriptor));
  cudnnStatus_t status = NORMA_CUDNN(SetPooling2dDescriptor)(
      pooling, CUDNN_POOLING_AVERAGE_COUNT_INCLUDE_PADDING, CUDNN_PROPAGATE_NAN, int(job.y.kernel), int(job.x.kernel),
      int(job.y.padding), int(job.x.padding), int(job.y.stride), int(job.x.stride));
  if (!image || !windows || status != CUDNN_STATUS_SUCCESS) return false;

  const float one = 1, zero = 0;
  if (job.op == WindowOp::mean) {
    status = NORMA_CUDNN(PoolingForward)(session.handle(), pooling, &one, image.get(), job.image.data, &zero,
                                         windows.get(), job.windows.data);
  } else {
    // An average's gradient does not read the forward pass's tensors, so the gradients stand in for them.
    status =
        NORMA_CUDNN(PoolingBackward)(session.handle(), pooling, &one, windows.get(), job.windows.data, windows.get(),
                                     job.windows.data, image.get(), job.image.data, &zero, image.get(), job.image.data);
  }
  if (CUDNN_STATUS_CATEGORY(status) == CUDNN_STATUS_NOT_SUPPORTED) return false;
  check_cudnn(status);
  note_path("cuDNN");
  return true;
}

}  // namespace norma::gpu::cudnn
