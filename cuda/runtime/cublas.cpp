// Matrix products. cuBLAS is some 600 MB, so it is loaded at the first product and not at the program's start.
#include <cublas_v2.h>
#include <dlfcn.h>

#include <atomic>

#include "core/backend/fail.hpp"
#include "cuda/runtime/jobs.hpp"
#include "cuda/runtime/lanes.hpp"

namespace norma::gpu {
namespace {

constexpr int64_t kWorkspaceBytes = 4 << 20;
std::atomic<bool> tf32_allowed = false;

void* open_library() {
  const std::string name = fmt::format("libcublas.so.{}", CUBLAS_VER_MAJOR);
  for (const std::string& path : {name, NORMA_TOOLKIT_LIBRARY_DIR "/" + name}) {
    if (void* library = dlopen(path.c_str(), RTLD_NOW | RTLD_LOCAL)) return library;
  }
  fail("matmul: a GPU needs {}, which is not on the library path: {}", name, dlerror());
}

struct Cublas {
  // Spelled out, because C++ sees two overloads of this name.
  using Gemm = cublasStatus_t(cublasHandle_t, cublasOperation_t, cublasOperation_t, int, int, int, const void*,
                              const void*, cudaDataType, int, long long, const void*, cudaDataType, int, long long,
                              const void*, void*, cudaDataType, int, long long, int, cublasComputeType_t,
                              cublasGemmAlgo_t);

  template <class Function>
  Function* find(const char* name) const {
    void* symbol = dlsym(library, name);
    if (symbol == nullptr) fail("matmul: needs {}, which this cuBLAS does not have", name);
    return reinterpret_cast<Function*>(symbol);
  }

  void* library = open_library();
  decltype(&cublasCreate_v2) create = find<decltype(cublasCreate_v2)>("cublasCreate_v2");
  decltype(&cublasSetStream_v2) set_stream = find<decltype(cublasSetStream_v2)>("cublasSetStream_v2");
  decltype(&cublasSetWorkspace_v2) set_workspace = find<decltype(cublasSetWorkspace_v2)>("cublasSetWorkspace_v2");
  decltype(&cublasSetMathMode) set_math_mode = find<decltype(cublasSetMathMode)>("cublasSetMathMode");
  decltype(&cublasGetStatusString) describe = find<decltype(cublasGetStatusString)>("cublasGetStatusString");
  Gemm* gemm = find<Gemm>("cublasGemmStridedBatchedEx");

  // A handle serves one thread at a time. Idle ones wait here, by device.
  std::mutex mutex;
  std::multimap<int, cublasHandle_t> idle;
};

Cublas& cublas() {
  static auto* const instance = new Cublas;
  return *instance;
}

void check(cublasStatus_t status) {
  if (status == CUBLAS_STATUS_ALLOC_FAILED) throw OutOfMemory("matmul: cuBLAS is out of memory");
  if (status != CUBLAS_STATUS_SUCCESS) fail("matmul: cuBLAS says: {}", cublas().describe(status));
}

class BorrowedHandle {
 public:
  explicit BorrowedHandle(int device) {
    const std::lock_guard lock(cublas().mutex);
    if (!cublas().idle.contains(device)) {
      const RelaxedCapture relaxed;
      cublasHandle_t handle = nullptr;
      check(cublas().create(&handle));
      // Split products of 16-bit matrices would otherwise add their pieces in 16 bits.
      check(cublas().set_math_mode(handle, CUBLAS_MATH_DISALLOW_REDUCED_PRECISION_REDUCTION));
      cublas().idle.emplace(device, handle);
    }
    node_ = cublas().idle.extract(device);
  }
  ~BorrowedHandle() {
    const std::lock_guard lock(cublas().mutex);
    cublas().idle.insert(std::move(node_));
  }
  BorrowedHandle(const BorrowedHandle&) = delete;
  BorrowedHandle& operator=(const BorrowedHandle&) = delete;

  cublasHandle_t get() const { return node_.mapped(); }

 private:
  decltype(Cublas::idle)::node_type node_;
};

cudaDataType data_type(DType dtype) {
  constexpr std::array kTypes = {CUDA_R_64F, CUDA_R_32F, CUDA_R_16F, CUDA_R_16BF};
  return kTypes.at(static_cast<std::size_t>(dtype));
}

cublasComputeType_t compute_type(DType dtype) {
  if (dtype == DType::f64) return CUBLAS_COMPUTE_64F;
  return dtype == DType::f32 && tf32_allowed ? CUBLAS_COMPUTE_32F_FAST_TF32 : CUBLAS_COMPUTE_32F;
}

}  // namespace

void allow_tf32(bool on) { tf32_allowed = on; }

void multiply(Queue& queue, const Product& job) {
  if (job.bias != nullptr) {
    map(queue, copy_rows({const_cast<void*>(job.bias), job.dtype}, 0, job.batch * job.m, job.n, {job.out, job.dtype}));
  }
  const BorrowedHandle handle(queue.context().device());
  check(cublas().set_stream(handle.get(), queue.stream()));
  // A workspace from our allocator is safe across streams and inside a capture. Setting the stream resets it.
  check(cublas().set_workspace(handle.get(), queue.scratch<char>(kWorkspaceBytes), kWorkspaceBytes));
  with_wide_float_type(job.dtype, [&]<class A>(A /*type*/) {
    const A alpha = 1;
    const A beta = job.bias != nullptr ? 1 : 0;
    const cudaDataType type = data_type(job.dtype);
    const auto flag = [](const Matrix& matrix) { return matrix.transposed ? CUBLAS_OP_T : CUBLAS_OP_N; };
    // cuBLAS is column-major, so it computes the transpose: bᵀ·aᵀ.
    check(cublas().gemm(handle.get(), flag(job.b), flag(job.a), int(job.n), int(job.m), int(job.k), &alpha, job.b.data,
                        type, int(job.b.pitch), job.b.batch_stride, job.a.data, type, int(job.a.pitch),
                        job.a.batch_stride, &beta, job.out, type, int(job.n), job.m * job.n, int(job.batch),
                        compute_type(job.dtype), CUBLAS_GEMM_DEFAULT));
  });
}

}  // namespace norma::gpu
