// The processes that mpirun started, or this one alone. Only this file knows whether the build has MPI.
#pragma once

#include <cstdlib>
#include <norma/autograd.hpp>
#include <norma/nn/module.hpp>
#include <optional>

#ifdef NORMA_HAS_DISTRIBUTED
#include <norma/distributed.hpp>
#endif

namespace example {

/// The rank that a launcher gave this process. It is known before there is a World.
inline std::optional<long> launched_rank() {
  for (const char* name : {"OMPI_COMM_WORLD_RANK", "PMIX_RANK", "PMI_RANK"}) {
    if (const char* rank = std::getenv(name)) return std::strtol(rank, nullptr, 10);
  }
  // A shell under Slurm has the number 0 too, and is no rank.
  const char* task = std::getenv("SLURM_PROCID");
  if (const long rank = task != nullptr ? std::strtol(task, nullptr, 10) : 0; rank > 0) return rank;
  return {};
}

#ifdef NORMA_HAS_DISTRIBUTED

inline constexpr bool kHasMpi = true;
using norma::distributed::DataParallel;
using norma::distributed::Share;
using norma::distributed::World;

#else

inline constexpr bool kHasMpi = false;

struct Share {
  std::int64_t begin, end;
  double weight;
  std::int64_t size() const { return end - begin; }
};

class World {
 public:
  explicit World(norma::Device device) : device_(device) {
    if (launched_rank() > 0) throw norma::Error("got several ranks, but this build has no MPI, so it needs one");
  }
  int rank() const { return 0; }
  int size() const { return 1; }
  norma::Device device() const { return device_; }
  Share share(std::int64_t count) const { return {0, count, 1}; }
  void broadcast(const norma::Tensor& /*tensor*/) const {}
  void all_reduce(const norma::Tensor& /*tensor*/) const {}

 private:
  norma::Device device_;
};

struct DataParallel {
  DataParallel(const World& /*world*/, norma::nn::Module& /*model*/) {}
  void backward(norma::Tape& tape, const norma::Tensor& loss, double /*weight*/) { tape.backward(loss); }
};

#endif

}  // namespace example
