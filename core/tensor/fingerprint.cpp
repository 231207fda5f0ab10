#include "core/tensor/fingerprint.hpp"

#include <algorithm>

namespace norma::detail {
namespace {

constinit thread_local CheckpointRun present_run;
constinit thread_local std::uint64_t last_unsure_run = 0;

}  // namespace

std::uint64_t new_serial() {
  static constinit std::atomic<std::uint64_t> ranges = 0;
  static constinit thread_local std::uint64_t last = 0;
  if (last % (1 << 20) == 0) last = ++ranges << 21;  // so that few tensors wait for an atomic
  return ++last;
}

std::uint64_t checkpoint_run() { return present_run.serial; }

Setting<CheckpointRun> start_checkpoint_run(bool is_second) {
  return {present_run, is_second || present_run.serial == 0 ? CheckpointRun{new_serial(), is_second} : present_run};
}

bool is_changed_already(std::uint64_t maker) { return present_run.is_second && maker != present_run.serial; }

bool fingerprints_are_unsure() { return last_unsure_run >= present_run.serial; }

std::uint64_t hash_of(const View& view) {
  if (view.storage->is_exposed || (view.storage->data != nullptr && !view.storage->block)) {
    last_unsure_run = std::max(last_unsure_run, present_run.serial);
  }
  std::uint64_t hash = fingerprint(view.storage->origin, view.storage->version.load(), view.dtype, view.offset);
  for (int axis = 0; axis < view.shape.rank(); ++axis) hash = fingerprint(hash, view.size(axis), view.strides[axis]);
  return hash;
}

}  // namespace norma::detail
