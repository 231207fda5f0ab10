// Chooses at run time among the instruction sets that the library was built for.
#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "core/cpu/dispatch.cpp"
#include <hwy/foreach_target.h>
// After the line above, which includes this file again for each target.
#include <hwy/highway.h>

#include "core/cpu/kernels.hpp"

namespace norma::cpu::HWY_NAMESPACE {

// Each is defined in a file that is compiled once for each target.
void map(const Map& job);
void reduce(const Reduce& job);
void softmax(const Softmax& job);
void dropout(const Dropout& job);
void generate(const Generate& job);
void window_op(const Windows& job);
void update(const UpdateRule& rule, double lr, const UpdateTarget& target);
void forward_rows(const NormForward& job);
void backward_rows(const NormBackward& job);
void row_steps(const NormJob& job);
void forward_columns(const NormForward& job);
void backward_columns(const NormBackward& job);

const Kernels& target_kernels() {
  static const Kernels all{.instruction_set = HWY_TARGET == HWY_AVX3 ? "AVX-512" : hwy::TargetName(HWY_TARGET),
                           .map = map,
                           .reduce = reduce,
                           .softmax = softmax,
                           .dropout = dropout,
                           .generate = generate,
                           .window_op = window_op,
                           .update = update,
                           .forward_rows = forward_rows,
                           .backward_rows = backward_rows,
                           .row_steps = row_steps,
                           .forward_columns = forward_columns,
                           .backward_columns = backward_columns};
  return all;
}

}  // namespace norma::cpu::HWY_NAMESPACE

#if HWY_ONCE
namespace norma::cpu {

HWY_EXPORT(target_kernels);

const Kernels& kernels() { return HWY_DYNAMIC_DISPATCH(target_kernels)(); }

}  // namespace norma::cpu
#endif
