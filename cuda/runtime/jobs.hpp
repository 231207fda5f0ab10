// A GPU's side of each job of backend::Backend.
#pragma once

#include <norma/error.hpp>

#include "core/backend/window.hpp"
#include "cuda/runtime/context.hpp"

// A kernel's file includes the header of its own job, and is not compiled again when another one changes.
namespace norma::backend {
struct Clip;
struct Dropout;
struct Gemm;
struct GemmSizes;
struct Generate;
struct Indexed;
struct Map;
struct NormJob;
struct Pairs;
struct Reduce;
struct Scan;
struct SlopeSums;
struct Softmax;
struct Sort;
struct UpdateRule;
struct UpdateTarget;
}  // namespace norma::backend

namespace norma::gpu {

/// As a CUDA graph. Each launch goes to the stream that the calling thread has at that time.
std::function<void()> capture(Context& context, const std::function<void()>& body);
void map(Queue& queue, const Map& job);
void reduce(Queue& queue, const Reduce& job);
bool sum_slopes(Queue& queue, const SlopeSums& job);
void scan(Queue& queue, const Scan& job);
void sort(Queue& queue, const Sort& job);
void gather(Queue& queue, const Indexed& job);
void scatter_add(Queue& queue, const Indexed& job);
bool pairs(Queue& queue, const Pairs& job);
void softmax(Queue& queue, const Softmax& job);
void window_op(Queue& queue, const Windows& job);
/// Copies each window of `count` rows of 16-bit [x.input, channels] into `width` elements of scratch, which are whole
/// packs and end in zeros. It takes no dilation, and writes fewer than 2³¹ elements.
Array unfold_rows(Queue& queue, Array rows, int64_t count, const WindowAxis& x, int channels, int width);
void pool(Queue& queue, const Windows& job);
/// Small products go to a kernel of Norma's own, and all others to cuBLASLt.
bool is_small_gemm(DType dtype, const GemmSizes& sizes);
void small_gemm(Queue& queue, std::span<const Gemm> jobs);
void cublas_gemm(Queue& queue, const Gemm& job);
bool cublas_gemm_with_gelu(Queue& queue, const Gemm& job, Array activated);
void generate(Queue& queue, const Generate& job);
void dropout(Queue& queue, const Dropout& job);
void clip(Queue& queue, const Clip& job);
void update(Queue& queue, const UpdateRule& rule, const double* lr, std::span<const UpdateTarget> targets);
bool norm(Queue& queue, const NormJob& job);

}  // namespace norma::gpu
