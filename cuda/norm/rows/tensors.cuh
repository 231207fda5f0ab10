// The tensors of a row kernel, whose rows need not be neighbours.
#pragma once

#include "cuda/primitives/device.cuh"
#include "cuda/primitives/fast_divisor.hpp"

namespace norma::gpu {

/// If it is strided, each of its rows starts at a whole pack. strided_row() serves any tensor of fewer than 2³¹ rows.
struct RowTensor {
  static constexpr int kAxes = 3;

  void* data = nullptr;
  bool strided = false;
  /// The rows lie along up to three axes. From one row to the next is `jumps[0]` elements, and each time that an inner
  /// axis ends, the next jump is added.
  FastDivisor rows_within[kAxes - 1] = {};
  int64_t jumps[kAxes] = {};

  NORMA_DEVICE explicit operator bool() const { return data != nullptr; }
  NORMA_DEVICE int64_t strided_start(int64_t row) const {
    const auto n = static_cast<unsigned>(row);
    return n * jumps[0] + rows_within[0].quotient_of(n) * jumps[1] + rows_within[1].quotient_of(n) * jumps[2];
  }
  template <class T>
  NORMA_DEVICE T* strided_row(int64_t row) const {
    return static_cast<T*>(data) + strided_start(row);
  }
  template <class T>
  NORMA_DEVICE T* row(int64_t row, int64_t width) const {
    return strided ? strided_row<T>(row) : static_cast<T*>(data) + row * width;
  }
};

/// The order of the inputs, here and in shared memory.
enum StagedInput : int {
  kStagedX = 0,
  kStagedResidual = 1,  // the branch, since the stream is in x's place
  kStagedGate = 1,
  kStagedDy = 1,
  kStagedDsum = 2,
  kStagedGateInBackward = 2,
  kStagedBranch = 3,
  kMaxInputs = 4,
};

struct RowTensors {
  RowTensor inputs[kMaxInputs];
  /// The first is y or dx. The second is the residual's sum, or the gradient of the gate or of the branch.
  RowTensor outputs[2];
  RowTensor cos, sin;                          // of f32, and half as wide
  Array branch_scale = {};                     // a row for each run
  Array dbranch_scale = {}, branch_sums = {};  // which a kernel writes as partial sums
  bool has_narrow_branch = false;              // of y's type
  void* wide_y = nullptr;                      // gets y in x's type too
};

}  // namespace norma::gpu
