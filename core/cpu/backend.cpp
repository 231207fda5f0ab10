// The CPU's Backend. There is one for each instruction set that the library was built for, and cpu_backend() chooses
// among them at run time.
#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "core/cpu/backend.cpp"
#include <hwy/foreach_target.h>
// After the line above, which includes this file again for each target.
#include <hwy/highway.h>
#include <sys/mman.h>

#include <cstdlib>
#include <cstring>

#include "core/base/fail.hpp"
#include "core/base/locks.hpp"
#include "core/cpu/kernels.hpp"

namespace norma::cpu::HWY_NAMESPACE {

// Each is defined in a file that is compiled once for each target; cmake/CpuKernels.cmake lists those.
void map(const Map& job);
void reduce(const Reduce& job);
void softmax(const Softmax& job);
void dropout(const Dropout& job);
void generate(const Generate& job);
void window_op(const Windows& job);
void clip(const Clip& job);
bool gemv(const Gemm& job);
void update(const UpdateRule& rule, double lr, const UpdateTarget& target);
void forward_rows(const NormForward& job);
void backward_rows(const NormBackward& job);
void row_steps(const NormJob& job);
void forward_columns(const NormForward& job);
void backward_columns(const NormBackward& job);

namespace {

class CpuBackend final : public Backend {
 public:
  explicit CpuBackend(CachingAllocator& allocator) : allocator_(allocator) {}

  std::string name() const override {
    const char* instruction_set = HWY_TARGET == HWY_AVX3 ? "AVX-512" : hwy::TargetName(HWY_TARGET);
    return fmt::format("{}, {} thread{}", instruction_set, thread_count(), thread_count() == 1 ? "" : "s");
  }
  CachingAllocator& allocator() override { return allocator_; }
  void upload(void* device, const void* host, std::size_t bytes) override { download(device, host, bytes); }
  void download(void* host, const void* device, std::size_t bytes) override {
    if (bytes > 0) std::memcpy(host, device, bytes);
  }

  void map(const Map& job) override { HWY_NAMESPACE::map(job); }
  void reduce(const Reduce& job) override { HWY_NAMESPACE::reduce(job); }
  void scan(const Scan& job) override { cpu::scan(job); }
  void sort(const Sort& job) override { cpu::sort(job); }
  void dropout(const Dropout& job) override { HWY_NAMESPACE::dropout(job); }
  void clip(const Clip& job) override { HWY_NAMESPACE::clip(job); }
  void softmax(const Softmax& job) override { HWY_NAMESPACE::softmax(job); }
  void window_op(const Windows& job) override { HWY_NAMESPACE::window_op(job); }
  bool convolve(const Convolution& job) override { return cpu::convolve(job); }
  bool adds_to_result(const Gemm& job) const override { return size_of(job.dtype) > 2; }
  void gemm(std::span<const Gemm> jobs) override {
    for (const Gemm& job : jobs) {
      if (!gemv(job)) cpu::gemm(job);
      if (job.row_sums) reduce(row_sums_of(job));
    }
  }

  // The CPU's scratch depends on the thread count, and comes from the allocator.
  bool norm(const NormJob& job, Workspace /*workspace*/) override {
    if (job.steps != nullptr) {
      row_steps(job);
    } else if (job.is_backward()) {
      (job.channels_last ? backward_columns : backward_rows)(job.backward());
    } else if (job.has(JobRole::sum)) {
      (job.channels_last ? forward_columns : forward_rows)(job.forward());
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
    HWY_NAMESPACE::generate(job);
    if (job.state != nullptr) ++job.state->draws;
  }

  void update(const UpdateRule& rule, const double* lr, std::span<const UpdateTarget> targets) override {
    for (const UpdateTarget& target : targets) {
      if (rule.kind == UpdateRule::Kind::scale) {
        Map scale =
            copy_rows({const_cast<void*>(target.grad), target.parameter.dtype}, 0, 1, target.count, target.parameter);
        scale.op = MapOp::multiply, scale.in[1].value = *target.grad_factor;
        map(scale);
      } else {
        ++*target.step;
        HWY_NAMESPACE::update(rule, *lr, target);
      }
    }
  }

 private:
  CachingAllocator& allocator_;
};

Backend& target_backend(CachingAllocator& allocator) {
  static auto* const instance = new CpuBackend(allocator);
  return *instance;
}

}  // namespace
}  // namespace norma::cpu::HWY_NAMESPACE

#if HWY_ONCE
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

HWY_EXPORT(target_backend);

}  // namespace
}  // namespace norma::cpu

norma::backend::Backend& norma::backend::cpu_backend() {
  using namespace cpu;
  static auto* const allocator = new CachingAllocator({.device = "cpu",
                                                       .allocate = allocate,
                                                       .free = std::free,
                                                       .overcommits = true,
                                                       .mutex = &detail::mutex_of(detail::Lock::cpu_memory)});
  return HWY_DYNAMIC_DISPATCH(target_backend)(*allocator);
}
#endif
