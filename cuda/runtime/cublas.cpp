// Large matrix products.
#include <cublasLt.h>

#include <map>

#include "core/base/fail.hpp"
#include "cuda/runtime/jobs.hpp"
#include "cuda/runtime/library.hpp"
#include "cuda/runtime/timeline.hpp"

namespace norma::gpu {
namespace {

constexpr std::uint64_t kMostWorkspaceBytes = 32 << 20;

const Library& cublas() {
  static const Library library("matmul", fmt::format("libcublasLt.so.{}", CUBLAS_VER_MAJOR), NORMA_TOOLKIT_LIBRARY_DIR);
  return library;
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

/// Queues out = a·b + beta·out with an epilogue, unless cuBLASLt has no kernel for that.
bool try_gemm(Queue& queue, const Gemm& job, double beta, cublasLtEpilogue_t epilogue, Array vector) {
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

  // The heuristic's first choice, and not the fastest of a trial, so that each run gives the same bits.
  cublasLtHandle_t handle = handle_of(queue.context().device());
  cublasLtMatmulHeuristicResult_t choice{};
  int found = 0;
  const cublasStatus_t status =
      NORMA_LT(MatmulAlgoGetHeuristic)(handle, operation.get(), left.get(), right.get(), result.get(), result.get(),
                                       preference.get(), 1, &choice, &found);
  if (status != CUBLAS_STATUS_NOT_SUPPORTED) check_cublas(status);
  if (status != CUBLAS_STATUS_SUCCESS || found == 0) return false;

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

bool fits_epilogue(const Gemm& job, Array vector) {
  return vector && vector.dtype == job.out.dtype && reinterpret_cast<std::uintptr_t>(vector.data) % 16 == 0;
}

}  // namespace

void cublas_gemm(Queue& queue, const Gemm& job) {
  if (fits_epilogue(job, job.bias) && try_gemm(queue, job, 0, CUBLASLT_EPILOGUE_BIAS, job.bias)) return;
  if (fits_epilogue(job, job.row_sums) && try_gemm(queue, job, 0, CUBLASLT_EPILOGUE_BGRADB, job.row_sums)) return;

  if (job.bias) map(queue, copy_rows(job.bias, 0, job.batch * job.m, job.n, job.out));
  if (!try_gemm(queue, job, job.bias ? 1 : 0, CUBLASLT_EPILOGUE_DEFAULT, {})) {
    fail("matmul: got {} products of [{}, {}] and [{}, {}], but needs sizes that cuBLASLt has a kernel for", job.batch,
         job.m, job.k, job.k, job.n);
  }
  if (job.row_sums) reduce(queue, row_sums_of(job));
}

}  // namespace norma::gpu
