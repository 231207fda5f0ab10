#include <cblas.h>
#include <dlfcn.h>

#include <algorithm>

#include "core/base/fail.hpp"
#include "core/cpu/kernels.hpp"

#ifdef NORMA_HAS_DNNL
#include <dnnl.h>
#endif

namespace norma::cpu {
namespace {

/// Whether the library stays on the calling thread inside our threads. OpenBLAS does so only in its build for OpenMP;
/// its usual one would set its own threads to work under each of ours.
template <class A>
bool takes_our_threads() {
#ifdef NORMA_HAS_DNNL
  if constexpr (std::is_same_v<A, float>) return true;
#endif
  constexpr int kOpenMp = 2;
  static const auto threading = reinterpret_cast<int (*)()>(dlsym(RTLD_DEFAULT, "openblas_get_parallel"));
  return threading != nullptr && threading() == kOpenMp;
}

CBLAS_TRANSPOSE flag(const Matrix& matrix) { return matrix.transposed ? CblasTrans : CblasNoTrans; }

template <class A>
void library_gemm(const GemmSizes& job, const Matrix& a, const Matrix& b, A beta, A* out, int64_t pitch) {
  const auto* left = a.values.as<A>();
  const auto* right = b.values.as<A>();
#ifdef NORMA_HAS_DNNL
  // OpenBLAS falls back to SSE3 on processors that are newer than it is.
  if constexpr (std::is_same_v<A, float>) {
    const dnnl_status_t status = dnnl_sgemm(a.transposed ? 'T' : 'N', b.transposed ? 'T' : 'N', job.m, job.n, job.k, 1,
                                            left, a.pitch, right, b.pitch, beta, out, pitch);
    if (status == dnnl_out_of_memory) throw OutOfMemory("matmul: oneDNN is out of memory");
    if (status == dnnl_success) return;
  }
#endif
  const auto call = [&](auto routine) {
    routine(CblasRowMajor, flag(a), flag(b), int(job.m), int(job.n), int(job.k), 1, left, int(a.pitch), right,
            int(b.pitch), beta, out, int(pitch));
  };
  if constexpr (std::is_same_v<A, float>) {
    call(cblas_sgemm);
  } else {
    call(cblas_dgemm);
  }
}

/// out = a·b + bias. If the result's longer side has a good stretch for each thread, each multiplies its own. With
/// few rows, that is up to twice as fast as oneDNN's own division of the work.
template <class A>
void wide_gemm(const Gemm& job, const Matrix& a, const Matrix& b, A* out) {
  constexpr int64_t kLine = 16, kShortestStretch = 96;
  const bool by_rows = job.m > job.n;
  const int64_t side = std::max(job.m, job.n);
  const bool divides = takes_our_threads<A>() && side >= kShortestStretch * thread_count();
  const int64_t work = divides ? job.m * job.n / kLine * job.k : 0;
  parallel_for(ceil_div(side, kLine), work, [&](int64_t first, int64_t last) {
    const int64_t start = first * kLine, count = std::min(last * kLine, side) - start;
    const int64_t row = by_rows ? start : 0, column = by_rows ? 0 : start;
    const GemmSizes part = {1, by_rows ? count : job.m, by_rows ? job.n : count, job.k};
    A* corner = out + row * job.n + column;
    if (job.bias) {
      Map spread = copy_rows(job.bias + column, 0, part.m, part.n, {corner, dtype_of<A>()});
      spread.out.strides[1] = job.n;
      cpu_backend().map(spread);
    }
    const Matrix rows = {a.values + row * (a.transposed ? 1 : a.pitch), a.transposed, a.pitch, 0};
    const Matrix columns = {b.values + column * (b.transposed ? b.pitch : 1), b.transposed, b.pitch, 0};
    library_gemm<A>(part, rows, columns, job.bias || job.adds ? 1 : 0, corner, job.n);
  });
}

/// One matrix of a batch. BLAS has no 16-bit products, so those are widened into `copy`.
template <class A>
Matrix operand(Matrix matrix, int64_t index, int64_t rows, int64_t columns, Scratch<A>& copy) {
  const Array first = matrix.values + index * matrix.batch_stride;
  if (first.dtype == dtype_of<A>()) return {first, matrix.transposed, matrix.pitch, 0};
  if (matrix.transposed) std::swap(rows, columns);
  copy = Scratch<A>(rows * columns);
  cpu_backend().map(copy_rows(first, matrix.pitch, rows, columns, {copy.data(), dtype_of<A>()}));
  return {{copy.data(), dtype_of<A>()}, matrix.transposed, columns, 0};
}

template <class A>
void gemm_range(const Gemm& job, int64_t first, int64_t last) {
  Scratch<A> left;
  Scratch<A> right;
  const Scratch<A> wide_out = job.out.dtype == dtype_of<A>() ? Scratch<A>() : Scratch<A>(job.m * job.n);
  for (int64_t index = first; index < last; ++index) {
    const Array out = job.out + index * job.m * job.n;
    const Array result = wide_out.data() != nullptr ? Array{wide_out.data(), dtype_of<A>()} : out;
    wide_gemm<A>(job, operand(job.a, index, job.m, job.k, left), operand(job.b, index, job.k, job.n, right),
                 result.as<A>());
    if (result.data != out.data) cpu_backend().map(copy_rows(result, job.n, job.m, job.n, out));
  }
}

}  // namespace

void gemm(const Gemm& job) {
  with_wide_float_type(job.dtype, [&]<class A>(A /*type*/) {
    parallel_for(job.batch, takes_our_threads<A>() ? shared_bytes(job) : 0,
                 [&](int64_t first, int64_t last) { gemm_range<A>(job, first, last); });
  });
}

}  // namespace norma::cpu
