// Large matrix products, and the guards against cuBLASLt's known faults.
#include <cublasLt.h>

#include <map>
#include <vector>

#include "core/backend/gemm.hpp"
#include "core/backend/map.hpp"
#include "core/base/fail.hpp"
#include "cuda/runtime/jobs.hpp"
#include "cuda/runtime/known_faults.hpp"
#include "cuda/runtime/library.hpp"
#include "cuda/runtime/timeline.hpp"

namespace norma::gpu {
namespace {

constexpr std::uint64_t kMostWorkspaceBytes = 32 << 20;
/// How many algorithms are looked at, if the first is not safe.
constexpr int kCandidates = 8;
/// With a pitch of this many bytes or more, some kernels compute wrong addresses.
constexpr int64_t kPitchLimit = int64_t{1} << 31;

const Library& cublas() {
  static const auto* const library =
      new Library("matmul", fmt::format("libcublasLt.so.{}", CUBLAS_VER_MAJOR), NORMA_TOOLKIT_LIBRARY_DIR);
  return *library;
}

/// The function cublasLt<name>, looked up once.
#define NORMA_LT(name)                                                                      \
  ([] {                                                                                     \
    static const auto function = cublas().find<decltype(cublasLt##name)>("cublasLt" #name); \
    return function;                                                                        \
  }())

void check_cublas(cublasStatus_t status) {
  if (status == CUBLAS_STATUS_ALLOC_FAILED) throw OutOfMemory("matmul: cuBLAS is out of memory");
  if (status != CUBLAS_STATUS_SUCCESS) fail("matmul: cuBLAS says: {}", NORMA_LT(GetStatusString)(status));
}

/// All threads share a device's handle, which has no state.
cublasLtHandle_t handle_of(int device) {
  static std::mutex mutex;
  static auto* const handles = new std::map<int, cublasLtHandle_t>;
  const std::lock_guard lock(mutex);
  cublasLtHandle_t& handle = (*handles)[device];
  if (handle == nullptr) {
    const RelaxedCapture relaxed;
    check_cublas(NORMA_LT(Create)(&handle));
  }
  return handle;
}

/// Owns one of cuBLASLt's descriptors.
template <class Opaque, class Attribute>
class Descriptor {
 public:
  using Set = cublasStatus_t (*)(Opaque*, Attribute, const void*, std::size_t);

  template <class Create, class Destroy, class... Arguments>
  Descriptor(Create create, Set set, Destroy destroy, Arguments... arguments) : set_(set) {
    Opaque* made = nullptr;
    check_cublas(create(&made, arguments...));
    owner_.reset(made, destroy);
  }
  template <class Value>
  void set(Attribute attribute, Value value) const {
    check_cublas(set_(get(), attribute, &value, sizeof value));
  }
  Opaque* get() const { return owner_.get(); }

 private:
  Set set_;
  std::shared_ptr<Opaque> owner_;
};
using Layout = Descriptor<cublasLtMatrixLayoutOpaque_t, cublasLtMatrixLayoutAttribute_t>;
using Operation = Descriptor<cublasLtMatmulDescOpaque_t, cublasLtMatmulDescAttributes_t>;
using Preference = Descriptor<cublasLtMatmulPreferenceOpaque_t, cublasLtMatmulPreferenceAttributes_t>;

cudaDataType data_type(DType dtype) {
  constexpr std::array kTypes = {CUDA_R_64F, CUDA_R_32F, CUDA_R_16F, CUDA_R_16BF};
  return kTypes.at(static_cast<std::size_t>(dtype));
}

cublasComputeType_t compute_type(DType dtype) {
  if (dtype == DType::f64) return CUBLAS_COMPUTE_64F;
  return dtype == DType::f32 && is_tf32_allowed() ? CUBLAS_COMPUTE_32F_FAST_TF32 : CUBLAS_COMPUTE_32F;
}

/// cuBLAS is column-major, so it sees the transpose of each matrix, and computes bᵀ·aᵀ.
Layout layout_of(const Matrix& matrix, int64_t batch, int64_t rows, int64_t columns) {
  if (matrix.transposed) std::swap(rows, columns);
  Layout layout(NORMA_LT(MatrixLayoutCreate), NORMA_LT(MatrixLayoutSetAttribute), NORMA_LT(MatrixLayoutDestroy),
                data_type(matrix.values.dtype), columns, rows, matrix.pitch);
  if (batch > 1) {
    layout.set(CUBLASLT_MATRIX_LAYOUT_BATCH_COUNT, static_cast<std::int32_t>(batch));
    layout.set(CUBLASLT_MATRIX_LAYOUT_STRIDED_BATCH_OFFSET, matrix.batch_stride);
  }
  return layout;
}

std::uint32_t alignment_of(const Matrix& matrix, int64_t batch) {
  const int64_t batch_bytes = batch > 1 ? matrix.batch_stride * size_of(matrix.values.dtype) : 0;
  return 1U << std::countr_zero(reinterpret_cast<std::uintptr_t>(matrix.values.data) | batch_bytes | 256U);
}

/// Some split-K kernels give each split k / splits terms, rounded down and then up to whole tiles. If that needs no
/// rounding up, the last k % splits terms are dropped. The tiles' lengths are all multiples of 8.
bool may_drop_terms(const cublasLtMatmulAlgo_t& algorithm, int64_t k) {
  std::int32_t splits = 0;
  std::size_t written = 0;
  check_cublas(NORMA_LT(MatmulAlgoConfigGetAttribute)(&algorithm, CUBLASLT_ALGO_CONFIG_SPLITK_NUM, &splits,
                                                      sizeof splits, &written));
  return splits > 1 && k % splits != 0 && k / splits % 8 == 0;
}

/// Queues out = a·b + beta·out with an epilogue, unless cuBLASLt has no kernel for that. `before` takes the values
/// before an epilogue's activation.
bool try_gemm(Queue& queue, const Gemm& job, double beta, cublasLtEpilogue_t epilogue, Array vector,
              Array before = {}) {
  const Matrix out{job.out, false, job.n, job.m * job.n};
  const Layout left = layout_of(job.b, job.batch, job.k, job.n);
  const Layout right = layout_of(job.a, job.batch, job.m, job.k);
  const Layout result = layout_of(out, job.batch, job.m, job.n);

  const Operation operation(NORMA_LT(MatmulDescCreate), NORMA_LT(MatmulDescSetAttribute), NORMA_LT(MatmulDescDestroy),
                            compute_type(job.dtype), data_type(wide_dtype(job.dtype)));
  operation.set(CUBLASLT_MATMUL_DESC_TRANSA, job.b.transposed ? CUBLAS_OP_T : CUBLAS_OP_N);
  operation.set(CUBLASLT_MATMUL_DESC_TRANSB, job.a.transposed ? CUBLAS_OP_T : CUBLAS_OP_N);
  operation.set(CUBLASLT_MATMUL_DESC_EPILOGUE, epilogue);
  if (vector) operation.set(CUBLASLT_MATMUL_DESC_BIAS_POINTER, vector.data);
  if (before) {
    operation.set(CUBLASLT_MATMUL_DESC_EPILOGUE_AUX_POINTER, before.data);
    operation.set(CUBLASLT_MATMUL_DESC_EPILOGUE_AUX_LD, job.n);
  }

  const Preference preference(NORMA_LT(MatmulPreferenceCreate), NORMA_LT(MatmulPreferenceSetAttribute),
                              NORMA_LT(MatmulPreferenceDestroy));
  preference.set(CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES, kMostWorkspaceBytes);
  // Split products of 16-bit matrices would otherwise add their pieces in 16 bits.
  if (size_of(job.out.dtype) == 2) {
    preference.set(CUBLASLT_MATMUL_PREF_REDUCTION_SCHEME_MASK, CUBLASLT_REDUCTION_SCHEME_COMPUTE_TYPE);
  }
  preference.set(CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_A_BYTES, alignment_of(job.b, job.batch));
  preference.set(CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_B_BYTES, alignment_of(job.a, job.batch));
  preference.set(CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_C_BYTES, alignment_of(out, job.batch));
  preference.set(CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_D_BYTES, alignment_of(out, job.batch));

  // The heuristic's first safe choice, and not the fastest of a trial, so that each run gives the same bits.
  cublasLtHandle_t handle = handle_of(queue.context().device());
  cublasLtMatmulHeuristicResult_t choice{};
  int found = 0;
  const auto choose_among = [&](int count) {
    std::vector<cublasLtMatmulHeuristicResult_t> results(count);
    const cublasStatus_t status =
        NORMA_LT(MatmulAlgoGetHeuristic)(handle, operation.get(), left.get(), right.get(), result.get(), result.get(),
                                         preference.get(), count, results.data(), &found);
    status == CUBLAS_STATUS_NOT_SUPPORTED ? void(found = 0) : check_cublas(status);
    for (const cublasLtMatmulHeuristicResult_t& candidate : std::span(results).first(found)) {
      choice = candidate;
      if (!may_drop_terms(choice.algo, job.k)) return true;
    }
    return false;
  };
  if (!choose_among(1) && (found == 0 || !choose_among(kCandidates))) {
    preference.set(CUBLASLT_MATMUL_PREF_REDUCTION_SCHEME_MASK, CUBLASLT_REDUCTION_SCHEME_NONE);
    if (found == 0 || !choose_among(1)) return false;
  }

  with_wide_float_type(job.dtype, [&]<class A>(A /*type*/) {
    const A one = 1;
    const auto kept = static_cast<A>(beta);
    check_cublas(NORMA_LT(Matmul)(handle, operation.get(), &one, job.b.values.data, left.get(), job.a.values.data,
                                  right.get(), &kept, job.out.data, result.get(), job.out.data, result.get(),
                                  &choice.algo, queue.scratch<char>(static_cast<int64_t>(choice.workspaceSize)),
                                  choice.workspaceSize, queue.stream()));
  });
  return true;
}

bool bias_fits_epilogue(const Gemm& job) {
  // Before the cuBLAS of CUDA 12.8.1, an epilogue may be wrong if the result is a vector.
  static const bool fails_on_vectors = NORMA_LT(GetVersion)() < 120804;
  if (fails_on_vectors && (job.m == 1 || job.n == 1)) return false;
  return job.bias && job.bias.dtype == job.out.dtype && are_aligned(16, job.bias.data);
}

bool is_too_wide(int64_t pitch, DType dtype) { return pitch * size_of(dtype) >= kPitchLimit; }

/// The operand, or a dense copy of it if cuBLASLt may misread it. The copy's pitch is its shorter side.
Matrix readable(Queue& queue, const Matrix& matrix, int64_t batch, int64_t rows, int64_t columns) {
  const DType dtype = matrix.values.dtype;
  if (!is_too_wide(matrix.pitch, dtype) &&
      !cublas_misreads_batch(matrix, batch, rows, columns, queue.properties().compute_capability)) {
    return matrix;
  }
  const Matrix copy{{queue.scratch<char>(batch * rows * columns * size_of(dtype)), dtype},
                    rows < columns,
                    std::min(rows, columns),
                    rows * columns};
  const auto operand = [](const Matrix& of) {
    return Operand{of.values, {of.transposed ? of.pitch : 1, of.transposed ? 1 : of.pitch, of.batch_stride}};
  };
  map(queue, {.compute = wide_dtype(dtype),
              .rank = 3,
              .sizes = {columns, rows, batch},
              .count = batch * rows * columns,
              .out = operand(copy),
              .in = {operand(matrix)}});
  return copy;
}

/// A result whose rows are too long is made in two halves, each of which is then copied to its place.
void gemm_in_halves(Queue& queue, const Gemm& job) {
  const int64_t half = ceil_div(job.n, 2), rows = job.batch * job.m;
  const Array scratch{queue.scratch<char>(rows * half * size_of(job.out.dtype)), job.out.dtype};
  for (const int64_t first : {int64_t{0}, half}) {
    Gemm part = job;
    part.n = std::min(half, job.n - first);
    part.b.values = job.b.values + first * (job.b.transposed ? job.b.pitch : 1);
    part.out = scratch, part.adds = false;
    if (job.bias) part.bias = job.bias + first;
    cublas_gemm(queue, part);
    Map copy = copy_rows(scratch, part.n, rows, part.n, job.out + first);
    copy.out.strides[1] = job.n;
    if (job.adds) copy.op = MapOp::add, copy.in[1] = copy.out;
    map(queue, copy);
  }
}

}  // namespace

bool cublas_gemm_with_gelu(Queue& queue, const Gemm& job, Array activated) {
  // The epilogue's tanh is the hardware's, which is accurate enough for 16 bits alone.
  if (size_of(job.out.dtype) != 2 || job.n % 8 != 0 || job.m == 1 || (job.bias && !bias_fits_epilogue(job)) ||
      is_too_wide(std::max({job.n, job.a.pitch, job.b.pitch}), job.dtype)) {
    return false;
  }
  Gemm fused = job;
  fused.out = activated;
  return try_gemm(queue, fused, 0, job.bias ? CUBLASLT_EPILOGUE_GELU_AUX_BIAS : CUBLASLT_EPILOGUE_GELU_AUX, job.bias,
                  job.out);
}

void cublas_gemm(Queue& queue, const Gemm& given) {
  if (is_too_wide(given.n, given.out.dtype)) return gemm_in_halves(queue, given);
  Gemm job = given;
  job.a = readable(queue, given.a, job.batch, job.m, job.k);
  job.b = readable(queue, given.b, job.batch, job.k, job.n);
  if (bias_fits_epilogue(job) && try_gemm(queue, job, 0, CUBLASLT_EPILOGUE_BIAS, job.bias)) return;

  if (job.bias) map(queue, copy_rows(job.bias, 0, job.batch * job.m, job.n, job.out));
  if (!try_gemm(queue, job, job.bias || job.adds ? 1 : 0, CUBLASLT_EPILOGUE_DEFAULT, {})) {
    fail("matmul: got {} products of [{}, {}] and [{}, {}], but needs sizes that cuBLASLt has a kernel for", job.batch,
         job.m, job.k, job.k, job.n);
  }
  // cuBLASLt has an epilogue for these, but runs it as a kernel of its own that is slower than this one.
  if (job.row_sums) reduce(queue, row_sums_of(given));
}

}  // namespace norma::gpu
