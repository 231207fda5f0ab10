#include "core/backend/backend.hpp"

#include "core/base/fail.hpp"
#include "cuda/cudnn/cudnn.hpp"
#include "cuda/runtime/jobs.hpp"
#include "cuda/runtime/known_faults.hpp"
#include "cuda/runtime/timeline.hpp"

namespace norma::gpu {
namespace {

class CudaBackend final : public Backend {
 public:
  explicit CudaBackend(int device) : device_(device) {}

  std::string name() const override { return context().name(); }
  CachingAllocator& allocator() override { return context().allocator(); }

  void synchronize() override {
    const Queue queue(context());
    refuse_in_capture(queue, "a wait for the device");
    check(cudaStreamSynchronize(queue.stream()), "synchronize");
    throw_if_noted(*context().fault());
  }

  void upload(void* device, const void* host, std::size_t bytes) override {
    if (bytes == 0) return;
    const Queue queue(context());
    refuse_in_capture(queue, "a copy from the host");
    check(cudaMemcpyAsync(device, host, bytes, cudaMemcpyHostToDevice, queue.stream()), "copy to the GPU");
    // Pageable memory has been staged by now. Pinned memory is read when the stream gets there.
    cudaPointerAttributes attributes{};
    check(cudaPointerGetAttributes(&attributes, host), "cudaPointerGetAttributes");
    if (attributes.type != cudaMemoryTypeUnregistered) check(cudaStreamSynchronize(queue.stream()), "copy to the GPU");
  }

  void download(void* host, const void* device, std::size_t bytes) override {
    const Queue queue(context());
    refuse_in_capture(queue, "a copy to the host");
    if (bytes > 0)
      check(cudaMemcpyAsync(host, device, bytes, cudaMemcpyDeviceToHost, queue.stream()), "copy to the CPU");
    synchronize();
  }

  void follow_default_stream() override { context().timeline().follow_default_stream(); }
  bool is_capturing() override { return gpu::is_capturing(Queue(context()).stream()); }
  std::function<void()> capture(const std::function<void()>& body) override { return gpu::capture(context(), body); }

  void map(const Map& job) override { run(gpu::map, job); }
  void reduce(const Reduce& job) override { run(gpu::reduce, job); }
  bool sum_slopes(const SlopeSums& job) override { return run(gpu::sum_slopes, job); }
  void scan(const Scan& job) override { run(gpu::scan, job); }
  void sort(const Sort& job) override { run(gpu::sort, job); }
  void gather(const Indexed& job) override { run(gpu::gather, job); }
  void scatter_add(const Indexed& job) override { run(gpu::scatter_add, job); }
  void softmax(const Softmax& job) override { run(gpu::softmax, job); }
  void window_op(const Windows& job) override { run(job.pools() ? pool : gpu::window_op, job); }
  bool convolve(const Convolution& job) override { return run(cudnn::convolve, job); }
  bool attend(const Attention& job) override { return run(cudnn::attend, job); }
  bool fuses(const AttentionKind& kind) override {
    return cudnn::takes_attention(kind, context().properties().compute_capability, cudnn::version());
  }
  bool pairs(const Pairs& job) override { return run(gpu::pairs, job); }
  void dropout(const Dropout& job) override { run(gpu::dropout, job); }
  void clip(const Clip& job) override { run(gpu::clip, job); }
  void generate(const Generate& job) override { run(gpu::generate, job); }
  void update(const UpdateRule& rule, const double* lr, std::span<const UpdateTarget> targets) override {
    run(gpu::update, rule, lr, targets);
  }

  void gemm(std::span<const Gemm> jobs) override {
    if (is_small_gemm(jobs[0].dtype, jobs[0])) return run(small_gemm, jobs);
    for (const Gemm& job : jobs) run(cublas_gemm, job);
  }
  bool gemm_with_gelu(const Gemm& job, Array activated) override {
    return !is_small_gemm(job.dtype, job) && run(cublas_gemm_with_gelu, job, activated);
  }
  bool adds_to_result(const Gemm& job) const override { return !is_small_gemm(job.dtype, job); }
  bool rounds_operands(const GemmSizes& sizes) const override { return is_small_gemm(DType::bf16, sizes); }

  bool norm(const NormJob& job, Workspace workspace) override {
    Queue queue(context(), workspace);
    return gpu::norm(queue, job);
  }
  int64_t workspace_bytes(const NormJob& job) override {
    // The workspace has to serve on any stream.
    std::size_t most = 0;
    for (const bool allows_cooperative : {true, false}) {
      Queue queue(context(), {}, Queue::DryRun{allows_cooperative});
      gpu::norm(queue, job);
      most = std::max(most, queue.workspace_used());
    }
    return static_cast<int64_t>(most);
  }

 private:
  Context& context() const { return Context::of(device_); }

  template <class Function, class... Arguments>
  std::invoke_result_t<Function, Queue&, const Arguments&...> run(Function function, const Arguments&... arguments) {
    Queue queue(context());
    return function(queue, arguments...);
  }

  static void refuse_in_capture(const Queue& queue, const char* what) {
    if (gpu::is_capturing(queue.stream()))
      fail("graph capture: got {}, but a graph needs work on the device alone", what);
  }

  int device_;
};

}  // namespace
}  // namespace norma::gpu

norma::backend::Backend& norma::backend::cuda_backend(int index) {
  gpu::Context::of(index);
  static auto* const backends = [] {
    auto* all = new std::vector<gpu::CudaBackend>;
    for (int device = 0; device < gpu::device_count(); ++device) all->emplace_back(device);
    return all;
  }();
  return (*backends)[index];
}
