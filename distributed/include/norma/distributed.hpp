// Data-parallel training in several processes.
//
// A program that includes this header links `norma::distributed`. docs/guide/distributed.md has the rules.
#pragma once

#include <cstdint>
#include <memory>
#include <norma/autograd.hpp>
#include <norma/export.hpp>
#include <norma/nn/module.hpp>
#include <norma/tensor.hpp>

namespace norma::distributed {

class Channel;

/// One rank's samples of a batch. It is empty if the batch is too short to reach that rank.
struct Share {
  std::int64_t begin = 0;  ///< The index of the first sample.
  std::int64_t end = 0;    ///< The index after the last sample.
  double weight = 0;       ///< The fraction of the batch that these samples are.
  /// The number of samples.
  std::int64_t size() const { return end - begin; }
};

/// The processes that mpirun or another launcher started together. A process started alone is a world of one.
/// All ranks make the same calls in the same order, each from one thread, the constructor included.
/// A rank that fails, or that exits while others wait for it, ends the job with a non-zero status.
class NORMA_API World {
 public:
  /// Joins the other ranks. If `device` is a GPU, the ranks on one machine take that GPU and those after it, one each.
  explicit World(Device device = Device::best());
  ~World();
  World(const World&) = delete;
  World& operator=(const World&) = delete;

  /// The number of this process, from 0 to `size() - 1`.
  int rank() const;
  /// The number of processes.
  int size() const;
  /// The device that this rank works on.
  Device device() const { return device_; }
  /// This rank's part of `count` samples. The shares of all ranks cover the samples in order, and their sizes differ by
  /// one at most.
  Share share(std::int64_t count) const;

  /// Overwrites `tensor` on every rank with its values on the rank `root`. The tensor is on the CPU or on `device()`.
  /// The change is never recorded.
  void broadcast(const Tensor& tensor, int root = 0) const;
  /// Overwrites `tensor` with its sum over the ranks, which all get the same bits. The tensor is on the CPU or on
  /// `device()`. The change is never recorded.
  void all_reduce(const Tensor& tensor) const;
  /// Waits for the other ranks, but not for a GPU.
  void barrier() const;

 private:
  friend class DataParallel;
  /// What carries tensors on `device`, or null if there is no one to carry them to.
  Channel* channel(std::string_view op, Device device) const;

  Device device_;
  Channel* gpu_channel_ = nullptr;
  int exceptions_at_start_;
};

/// The options of DataParallel.
struct DataParallelOptions {
  /// Gradients are sent in buckets. The first holds about 1 MiB, and each next one twice as much, up to this size.
  std::int64_t bucket_bytes = 16 << 20;
  /// The `BackwardOptions::loss_scale` of each backward pass.
  std::optional<double> loss_scale = {};
};

/// Keeps the ranks' copies of a model equal. Make it once the model has its device, dtype and frozen parameters.
class NORMA_API DataParallel {
 public:
  /// Gives every rank the parameters and buffers of rank 0. Throws Error on all ranks if their models differ.
  DataParallel(const World& world, nn::Module& model, const DataParallelOptions& options = {});
  DataParallel(DataParallel&&) noexcept;
  DataParallel& operator=(DataParallel&&) noexcept;
  ~DataParallel();

  /// Runs `tape.backward(loss)`, and leaves in each parameter's `grad()` the sum over the ranks of weight · grad. For a
  /// loss that is a mean over samples, pass the weight of the Share. With a weight of 0, `loss` may be undefined.
  /// Throws Error if a parameter's dtype, device or `requires_grad()` has changed since the constructor.
  void backward(Tape& tape, const Tensor& loss, double weight);
  /// Does the same with a weight of 1 / ranks, which is right for shares of equal size.
  void backward(Tape& tape, const Tensor& loss);

 private:
  struct Impl;
  std::unique_ptr<Impl> impl_;
};

}  // namespace norma::distributed
