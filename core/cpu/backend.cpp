#include <sys/mman.h>

#include <cstdlib>
#include <cstring>

#include "core/base/fail.hpp"
#include "core/base/locks.hpp"
#include "core/cpu/kernels.hpp"

namespace norma::cpu {
namespace {

void* allocate(std::size_t bytes) {
  constexpr std::size_t kHugePage = 2 << 20;
  const bool large = bytes >= 2 * kHugePage;
  void* data = nullptr;
  if (posix_memalign(&data, large ? kHugePage : 64, bytes) != 0) return nullptr;
  if (large) madvise(data, bytes, MADV_HUGEPAGE);
  return data;
}

class CpuBackend final : public Backend {
 public:
  std::string name() const override {
    return fmt::format("{}, {} thread{}", kernels().instruction_set, thread_count(), thread_count() == 1 ? "" : "s");
  }
  CachingAllocator& allocator() override { return allocator_; }
  void synchronize() override {}
  void upload(void* device, const void* host, std::size_t bytes) override { download(device, host, bytes); }
  void download(void* host, const void* device, std::size_t bytes) override {
    if (bytes > 0) std::memcpy(host, device, bytes);
  }

  bool is_capturing() override { return false; }
  std::function<void()> capture(const std::function<void()>& body) override {
    body();
    return body;
  }

  void map(const Map& job) override { kernels().map(job); }
  void reduce(const Reduce& job) override { kernels().reduce(job); }
  void scan(const Scan& job) override { cpu::scan(job); }
  void sort(const Sort& job) override { cpu::sort(job); }
  void dropout(const Dropout& job) override { kernels().dropout(job); }
  void clip(const Clip& job) override { cpu::clip(job); }
  void softmax(const Softmax& job) override { kernels().softmax(job); }
  void window_op(const Windows& job) override { kernels().window_op(job); }
  bool convolve(const Convolution& job) override { return cpu::convolve(job); }
  bool adds_to_result(const Gemm& job) const override { return size_of(job.dtype) > 2; }
  void gemm(std::span<const Gemm> jobs) override {
    for (const Gemm& job : jobs) cpu::gemm(job);
  }
  bool rounds_operands(const GemmSizes& /*sizes*/) const override { return false; }

  // The CPU's scratch depends on the thread count, and comes from the allocator.
  bool norm(const NormJob& job, Workspace /*workspace*/) override {
    if (job.steps != nullptr) {
      kernels().row_steps(job);
    } else if (job.is_backward()) {
      (job.channels_last ? kernels().backward_columns : kernels().backward_rows)(job.backward());
    } else if (job.has(JobRole::sum)) {
      (job.channels_last ? kernels().forward_columns : kernels().forward_rows)(job.forward());
    }
    if (!job.moments.mean) return true;
    with_wide_float_type(job.x_dtype, [&]<class A>(A /*type*/) {
      for (int64_t row = 0; row < job.rows(); ++row)
        job.moments.write(Stats<A, true>::load(job.stats, row, job), row, job);
    });
    return true;
  }

  void gather(const Indexed& job) override {
    Fault fault;
    const int64_t rows = job.sizes.outer * job.count;
    with_type(job.table.dtype, [&]<class T>(T /*type*/) {
      parallel_for(rows, rows * job.sizes.inner * size_of(job.table.dtype), [&](int64_t first, int64_t last) {
        const Indexed local = job;  // a byte store could alias the original, which would be read again and again
        const int64_t inner = local.sizes.inner;
        for (int64_t row = first; row < last; ++row) {
          const int64_t source = source_of_row(local, row, &fault);
          T* picked = local.picked.as<T>() + row * inner;
          if (source < 0) continue;  // the call throws
          for (int64_t i = 0; i < inner; ++i) picked[i] = local.table.as<T>()[source + i];
        }
      });
    });
    throw_if_noted(fault);
  }

  void scatter_add(const Indexed& job) override {
    const Around sizes = job.sizes;
    with_float_type(job.picked.dtype, [&]<class T>(T /*type*/) {
      // Each thread owns a range of the table's rows, and adds only what falls in it.
      parallel_for(sizes.length, sizes.outer * job.count * sizes.inner * 8, [&](int64_t first, int64_t last) {
        for (int64_t row = 0; row < sizes.outer * job.count; ++row) {
          const int64_t outer = sizes.outer == 1 ? 0 : row / job.count;
          const auto index = job.indices.load<int64_t>(row - outer * job.count);
          if (index < first || index >= last) continue;
          auto* total = job.table.as<Wide<T>>() + (outer * sizes.length + index) * sizes.inner;
          const T* added = job.picked.as<T>() + row * sizes.inner;
          for (int64_t i = 0; i < sizes.inner; ++i) total[i] += convert<Wide<T>>(added[i]);
        }
      });
    });
  }

  void generate(const Generate& job) override {
    kernels().generate(job);
    if (job.state != nullptr) ++job.state->draws;
  }

  void update(const UpdateRule& rule, const double* lr, std::span<const UpdateTarget> targets) override {
    for (const UpdateTarget& target : targets) {
      if (rule.kind == UpdateRule::Kind::scale) {
        Map scale =
            copy_rows({const_cast<void*>(target.grad), target.parameter.dtype}, 0, 1, target.count, target.parameter);
        scale.op = MapOp::multiply, scale.in[1].value = *target.grad_factor;
        kernels().map(scale);
      } else {
        ++*target.step;
        kernels().update(rule, *lr, target);
      }
    }
  }

 private:
  CachingAllocator allocator_{{.device = "cpu",
                               .allocate = allocate,
                               .free = std::free,
                               .overcommits = true,
                               .mutex = &detail::mutex_of(detail::Lock::cpu_memory)}};
};

}  // namespace

}  // namespace norma::cpu

norma::backend::Backend& norma::backend::cpu_backend() {
  static auto* const instance = new cpu::CpuBackend;
  return *instance;
}
