#include "cuda/runtime/context.hpp"

#include <algorithm>
#include <atomic>
#include <set>
#include <utility>

#include "core/base/fail.hpp"
#include "cuda/runtime/timeline.hpp"

namespace norma::gpu {
namespace {

struct Guarded {
  const StreamGuard* owner;
  int device;
  std::shared_ptr<StreamTimeline> timeline;
};
// Static objects may call Norma after the thread's own have been destroyed, so this one has no destructor. It is null
// while the thread has no guard.
thread_local std::vector<Guarded>* guards = nullptr;
std::atomic<bool> tf32 = false;

void* allocate_on(int device, std::size_t bytes) {
  const DeviceScope scope(device);
  const RelaxedCapture relaxed;
  void* data = nullptr;
  const cudaError_t status = cudaMalloc(&data, bytes);
  if (status == cudaErrorMemoryAllocation) {
    cudaGetLastError();
    return nullptr;
  }
  check(status, "cudaMalloc");
  return data;
}

void free_on(int device, void* data) {
  const DeviceScope scope(device, std::nothrow);
  const RelaxedCapture relaxed;
  cudaFree(data);
}

struct DeviceFault {
  Fault fault;
  int device;
  DeviceFault* next;
};

/// A kernel may still write to a fault after its thread has ended, so none is ever reused.
void* new_fault_memory() {
  constexpr int kPerPage = 4096 / sizeof(DeviceFault);
  static std::mutex mutex;
  static DeviceFault* next = nullptr;
  static int left = 0;
  const std::lock_guard lock(mutex);
  if (left == 0) {
    const RelaxedCapture relaxed;
    void* page = nullptr;
    check(cudaHostAlloc(&page, kPerPage * sizeof(DeviceFault), cudaHostAllocPortable | cudaHostAllocMapped),
          "cudaHostAlloc");
    next = static_cast<DeviceFault*>(page);
    left = kPerPage;
  }
  --left;
  return next++;
}

void order(StreamTimeline& first, StreamTimeline& then) {
  const DeviceScope scope(first.device());
  if (first.can_precede(&then) && !is_capturing(then.stream())) first.precede(then);
}

Context& current_context() {
  int device = 0;
  if (device_count() > 0) check(cudaGetDevice(&device), "cudaGetDevice");
  return Context::of(device);
}

void push_guard(const StreamGuard* owner, std::shared_ptr<StreamTimeline> timeline) {
  if (guards == nullptr) guards = new std::vector<Guarded>;
  guards->push_back({owner, timeline->device(), std::move(timeline)});
}

}  // namespace

void check(cudaError_t status, const char* call) {
  if (status == cudaSuccess) return;
  cudaGetLastError();
  const std::string message = fmt::format("{}: {}", call, cudaGetErrorString(status));
  if (status == cudaErrorMemoryAllocation) throw OutOfMemory(message);
  throw Error(message);
}

int device_count() {
  static const int count = [] {
    int found = 0;
    if (cudaGetDeviceCount(&found) == cudaSuccess) return found;
    cudaGetLastError();
    return 0;
  }();
  return count;
}

DeviceScope::DeviceScope(int device) : DeviceScope(device, std::nothrow) { check(status_, "choosing the GPU"); }

DeviceScope::DeviceScope(int device, std::nothrow_t /*tag*/) {
  int current = 0;
  status_ = cudaGetDevice(&current);
  if (status_ != cudaSuccess || current == device) return;
  status_ = push_primary_context(device);
  switched_ = status_ == cudaSuccess;
}

DeviceScope::~DeviceScope() {
  if (switched_) pop_context();
}

Context& Context::of(int device) {
  if (device >= device_count()) {
    fail("cuda:{}: needs that GPU, but CUDA finds {}{}", device, device_count(),
         device_count() == 0 ? " (no GPU, or no NVIDIA driver recent enough for this build)" : "");
  }
  static auto* const contexts = new std::vector<std::atomic<Context*>>(device_count());
  std::atomic<Context*>& context = (*contexts)[device];
  if (context == nullptr) {
    static std::mutex mutex;
    const std::lock_guard lock(mutex);
    if (context == nullptr) context = new Context(device);
  }
  return *context;
}

Context::Context(int device)
    : device_(device),
      allocator_({.device = fmt::format("cuda:{}", device),
                  .allocate = [device](std::size_t bytes) { return allocate_on(device, bytes); },
                  .free = [device](void* data) { free_on(device, data); },
                  .current_timeline = [this] { return timeline().current(); }}) {
  const DeviceScope scope(device);
  const RelaxedCapture relaxed;
  cudaDeviceProp properties{};
  check(cudaGetDeviceProperties(&properties, device), "cudaGetDeviceProperties");
  name_ = properties.name;
  int memory_khz = 0;
  check(cudaDeviceGetAttribute(&memory_khz, cudaDevAttrMemoryClockRate, device), "cudaDeviceGetAttribute");
  properties_ = {.sm_count = properties.multiProcessorCount,
                 .blocks_per_sm = properties.maxBlocksPerMultiProcessor,
                 .shared_per_sm = static_cast<int>(properties.sharedMemPerMultiprocessor),
                 .shared_per_block = static_cast<int>(properties.sharedMemPerBlockOptin),
                 .shared_reserved = static_cast<int>(properties.reservedSharedMemPerBlock),
                 .cooperative = properties.cooperativeLaunch != 0,
                 .compute_capability = 10 * properties.major + properties.minor,
                 .bandwidth = 2e3 * memory_khz * properties.memoryBusWidth / 8,  // two transfers in each cycle
                 .l2_bytes = properties.l2CacheSize};
  if (const cudaError_t status = probe_code_version(properties_.code_version); status != cudaSuccess) {
    cudaGetLastError();
    fail(
        "cuda:{}: {} (sm_{}{}) cannot run this build's kernels: {}. It needs sm_75 or later, named in "
        "CMAKE_CUDA_ARCHITECTURES",
        device, name_, properties.major, properties.minor, cudaGetErrorString(status));
  }
  cudaStream_t stream = nullptr;
  check(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking), "cudaStreamCreate");
  own_timeline_ = std::make_shared<StreamTimeline>(device, stream);
}

StreamTimeline& Context::timeline() const {
  if (guards == nullptr) return *own_timeline_;
  const auto guard = std::ranges::find(guards->rbegin(), guards->rend(), device_, &Guarded::device);
  return guard == guards->rend() ? *own_timeline_ : *guard->timeline;
}

Fault* Context::fault() const {
  // A list with no destructor, for the same reason as `guards`.
  thread_local DeviceFault* faults = nullptr;
  for (DeviceFault* entry = faults; entry != nullptr; entry = entry->next) {
    if (entry->device == device_) return &entry->fault;
  }
  faults = new (new_fault_memory()) DeviceFault{{}, device_, faults};
  return &faults->fault;
}

Queue::Queue(Context& context, Workspace workspace, std::optional<DryRun> dry_run)
    : context_(context),
      scope_(context.device()),
      stream_(context.timeline().stream()),
      workspace_(workspace),
      is_dry_run_(dry_run.has_value()),
      allows_cooperative_(dry_run ? dry_run->allows_cooperative : context.timeline().has_whole_gpu()) {}

void Queue::allow_shared_memory(const void* kernel) const {
  static std::mutex mutex;
  static auto* const allowed = new std::set<std::pair<const void*, int>>;
  const std::lock_guard lock(mutex);
  // A green context may have attributes of its own.
  if (allows_cooperative_ && allowed->contains({kernel, context_.device()})) return;
  check(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, properties().shared_per_block),
        "cudaFuncSetAttribute");
  if (allows_cooperative_) allowed->emplace(kernel, context_.device());
}

void* Queue::take(std::size_t bytes) {
  if (!workspace_ && !is_dry_run_) return scratch_.emplace_back(context_.allocator().allocate(bytes))->data;
  constexpr std::size_t kAlignment = 256;
  const std::size_t start = round_up(workspace_used_, kAlignment);
  workspace_used_ = start + bytes;
  alignas(kAlignment) static std::byte never_read;
  if (is_dry_run_) return &never_read;
  if (workspace_used_ > workspace_->size()) {
    fail("workspace: got {} bytes, but the kernels need {} or more", workspace_->size(), workspace_used_);
  }
  return workspace_->data() + start;
}

void allow_tf32(bool on) { tf32 = on; }
bool is_tf32_allowed() { return tf32; }

void* current_stream(Device device) {
  if (!device.is_cuda()) fail("current_stream: got the CPU, but needs a GPU");
  return Context::of(device.index()).timeline().stream();
}

StreamGuard::StreamGuard(void* stream) {
  StreamTimeline& outer = current_context().timeline();
  auto timeline = std::make_shared<StreamTimeline>(outer.device(), static_cast<cudaStream_t>(stream));
  if (is_capturing(outer.stream()) && !is_capturing(timeline->stream())) {
    fail("StreamGuard: got a stream that is not being captured, but the graph capture around it needs all the work");
  }
  order(outer, *timeline);
  push_guard(this, std::move(timeline));
}

StreamGuard::StreamGuard(void* stream, Unordered /*tag*/) {
  const Context& context = current_context();
  throw_if_noted(*context.fault());
  push_guard(this, std::make_shared<StreamTimeline>(context.device(), static_cast<cudaStream_t>(stream), false));
}

StreamGuard::~StreamGuard() {
  if (guards == nullptr) return;
  const auto found = std::ranges::find(*guards, this, &Guarded::owner);
  if (found == guards->end()) return;
  const Guarded ended = *found;
  guards->erase(found);
  if (guards->empty()) delete std::exchange(guards, nullptr);
  try {
    if (ended.timeline->is_ordered()) order(*ended.timeline, Context::of(ended.device).timeline());
  } catch (const Error&) {
    // A broken stream or context shows again at the next call, which can throw.
  }
  // Only a block of memory that was used on the stream can outlive the guard.
  if (ended.timeline.use_count() > 1) ended.timeline->close();
}

}  // namespace norma::gpu
