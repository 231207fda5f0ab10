// Data-parallel training in several processes. Link norma::distributed. docs/guide/distributed.md has the rules.
#pragma once

#include <cstdint>
#include <memory>
#include <norma/autograd.hpp>
#include <norma/export.hpp>
#include <norma/nn/module.hpp>
#include <norma/tensor.hpp>

namespace norma::distributed {

class Channel;

/// One rank's samples of a batch: from `begin` up to `end`. There are none if the batch is too short to reach it.
struct Share {
  std::int64_t begin = 0, end = 0;
  double weight = 0;  // its fraction of the batch
  std::int64_t size() const { return end - begin; }
};

/// The processes that mpirun or another launcher started together. A process started alone is a world of one.
/// All ranks make the same calls in the same order, each from one thread, the constructor included.
/// A rank that fails, or that exits while others wait for it, ends the job with a non-zero status.
class NORMA_API World {
 public:
  /// With a GPU, the ranks on one machine take that one and those after it, one each.
  explicit World(Device device = Device::best());
  ~World();
  World(const World&) = delete;
  World& operator=(const World&) = delete;

  int rank() const;
  int size() const;
  Device device() const { return device_; }
  /// The shares of all ranks cover `count` samples in order, and their sizes differ by one at most.
  Share share(std::int64_t count) const;

  // In place, never recorded. The tensor is on the CPU or on device(), and all ranks end with the same bits.
  void broadcast(const Tensor& tensor, int root = 0) const;
  void all_reduce(const Tensor& tensor) const;  // the sum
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

struct DataParallelOptions {
  /// Gradients travel in buckets. The first holds about 1 MiB, and each next one twice as much, up to this.
  std::int64_t bucket_bytes = 16 << 20;
};

/// Keeps the ranks' copies of a model equal. Make it once the model has its device, dtype and frozen parameters.
class NORMA_API DataParallel {
 public:
  /// Throws on all ranks if their models differ. Else gives them the parameters and buffers of rank 0.
  DataParallel(const World& world, nn::Module& model, const DataParallelOptions& options = {});
  DataParallel(DataParallel&&) noexcept;
  DataParallel& operator=(DataParallel&&) noexcept;
  ~DataParallel();

  /// Runs tape.backward(loss), and leaves in each parameter's grad() the sum over the ranks of weight × grad().
  /// For a loss that is a mean over samples, the weight is the Share's. With a weight of 0, the loss may be undefined.
  void backward(Tape& tape, const Tensor& loss, double weight);
  /// The plain mean, for shares of equal size.
  void backward(Tape& tape, const Tensor& loss);

 private:
  struct Impl;
  std::unique_ptr<Impl> impl_;
};

}  // namespace norma::distributed
