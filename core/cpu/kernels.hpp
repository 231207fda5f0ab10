// The CPU's side of each job of backend::Backend.
#pragma once

#include "core/backend/backend.hpp"
#include "core/cpu/scratch.hpp"

namespace norma::cpu {

/// The jobs that are compiled once for each instruction set; cmake/CpuKernels.cmake lists their files.
struct Kernels {
  const char* instruction_set;
  void (*map)(const Map& job);
  void (*reduce)(const Reduce& job);
  void (*softmax)(const Softmax& job);
  void (*dropout)(const Dropout& job);
  void (*generate)(const Generate& job);
  void (*window_op)(const Windows& job);
  void (*update)(const UpdateRule& rule, double lr, const UpdateTarget& target);
  void (*forward_rows)(const NormForward& job);
  void (*backward_rows)(const NormBackward& job);
  void (*row_steps)(const NormJob& job);
  void (*forward_columns)(const NormForward& job);
  void (*backward_columns)(const NormBackward& job);
};

/// Those of the best instruction set that the processor has.
const Kernels& kernels();

void gemm(const Gemm& job);
bool convolve(const Convolution& job);
void scan(const Scan& job);
void sort(const Sort& job);
void clip(const Clip& job);

}  // namespace norma::cpu
