// The CPU's side of each job of backend::Backend.
#pragma once

#include "core/backend/backend.hpp"
#include "core/cpu/scratch.hpp"

namespace norma::cpu {

void map(const Map& job);
void reduce(const Reduce& job);
void softmax(const Softmax& job);
void window_op(const Windows& job);
void gemm(const Gemm& job);
void update(const UpdateRule& rule, double lr, const UpdateTarget& target);
void forward_rows(const NormForward& job);
void backward_rows(const NormBackward& job);
void forward_columns(const NormForward& job);
void backward_columns(const NormBackward& job);

/// The instruction set that Highway has chosen.
const char* vector_target();

}  // namespace norma::cpu
