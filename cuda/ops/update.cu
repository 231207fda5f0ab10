// An optimizer step for many parameters in one launch. Their descriptions travel as the kernel's arguments.
#include "core/backend/update.hpp"
#include "cuda/primitives/launch.cuh"
#include "cuda/primitives/pack.cuh"
#include "cuda/primitives/thread_group.cuh"

namespace norma::gpu {
namespace {

constexpr int kThreads = 256, kElementsPerThread = 4;
constexpr int kElementsPerBlock = kElementsPerThread * kThreads;

// Arguments are limited to 4 KB before CUDA 12.1, and to 32 KB since. Short ones launch faster.
constexpr int kFewTargets = 36;
constexpr int kManyTargets = CUDART_VERSION >= 12010 ? 288 : kFewTargets;

template <int Capacity>
struct Batch {
  int size;
  unsigned block_ends[Capacity];
  UpdateTarget targets[Capacity];
};
static_assert(sizeof(Batch<kFewTargets>) + sizeof(UpdateRule) + sizeof(double*) <= 4096);

/// The number of the step that is being taken. Each of the parameter's blocks calls this once, and counts itself in
/// the high bits. The last one knows that all have read the old count, and writes the new one.
NORMA_DEVICE int64_t count_step(int64_t* step, unsigned blocks) {
  constexpr unsigned long long kOneBlock = 1ULL << kStepBits;
  auto* word = reinterpret_cast<unsigned long long*>(step);
  const unsigned long long seen = atomicAdd(word, kOneBlock);
  const unsigned long long next = seen % kOneBlock + 1;
  if (seen / kOneBlock == blocks - 1) atomicExch(word, next);
  return static_cast<int64_t>(next);
}

template <class A, class T>
NORMA_DEVICE void update_block(const UpdateRule& rule, const double* lr, const UpdateTarget& target, unsigned block,
                               unsigned blocks) {
  const int64_t start = int64_t{block} * kElementsPerBlock + threadIdx.x;
  const auto exists = [&](int e) { return start + e * kThreads < target.count; };
  const auto load = [&](auto* values) {
    using Stored = std::remove_cvref_t<decltype(*values)>;
    return make_pack<kElementsPerThread>(
        [&](int e) { return values != nullptr && exists(e) ? values[start + e * kThreads] : Stored{}; });
  };
  T* parameter = target.parameter.as<T>();
  A* first_moment = static_cast<A*>(target.first_moment);
  A* second_moment = static_cast<A*>(target.second_moment);
  const auto grads = load(static_cast<const T*>(target.grad));
  const A factor = target.grad_factor != nullptr ? static_cast<A>(*target.grad_factor) : 1;
  if (rule.kind == UpdateRule::Kind::scale) {
    return each_element<kElementsPerThread>([&](int e) {
      if (exists(e)) parameter[start + e * kThreads] = convert<T>(scaled_grad(grads[e], factor));
    });
  }
  const auto values = load(parameter);
  auto first = load(first_moment);
  auto second = load(second_moment);
  constexpr bool kHasMaster = !std::is_same_v<T, A>;
  [[maybe_unused]] const auto master = load(kHasMaster ? target.master : nullptr);

  auto* updater = reinterpret_cast<Updater<A>*>(shared_memory());
  if (threadIdx.x == 0) {
    const double rate = *lr;
    *updater = Updater<A>(rule, target, rate, count_step(target.step, blocks));
  }
  __syncthreads();

  each_element<kElementsPerThread>([&](int e) {
    if (!exists(e)) return;
    A value = convert<A>(values[e]);
    const int64_t at = start + e * kThreads;
    if (rule.kind == UpdateRule::Kind::average) {
      first_moment[at] = updater->average(value, first[e]);
      return;
    }
    if constexpr (kHasMaster) value = unrounded(values[e], master[e]);
    const A grad = scaled_grad(grads[e], factor);
    value = rule.kind == UpdateRule::Kind::adamw ? updater->adamw(value, grad, first[e], second[e])
                                                 : updater->sgd(value, grad, first[e]);
    parameter[at] = convert<T>(value);
    if constexpr (kHasMaster) target.master[at] = value;
    if (std::is_same_v<T, float> && target.rounded) target.rounded.store_float(at, value);
    if (first_moment != nullptr) first_moment[at] = first[e];
    if (second_moment != nullptr) second_moment[at] = second[e];
  });
}

template <class A, int Capacity>
__global__ void __launch_bounds__(kThreads)
    update_kernel(const __grid_constant__ Batch<Capacity> batch, const UpdateRule rule, const double* lr) {
  int index = 0;
  for (int last = batch.size - 1; index < last;) {
    const int middle = (index + last) / 2;
    blockIdx.x < batch.block_ends[middle] ? last = middle : index = middle + 1;
  }
  const unsigned first_block = index > 0 ? batch.block_ends[index - 1] : 0;
  const UpdateTarget target = batch.targets[index];
  wait_for_earlier_kernels();
  with_float_type(target.parameter.dtype, [&](auto type) {
    if constexpr (std::is_same_v<Wide<decltype(type)>, A>) {
      update_block<A, decltype(type)>(rule, lr, target, blockIdx.x - first_block,
                                      batch.block_ends[index] - first_block);
    }
  });
}

/// Updates those of the targets whose arithmetic runs in A.
template <class A, int Capacity>
void update_in_batches(Queue& queue, const UpdateRule& rule, const double* lr, std::span<const UpdateTarget> targets) {
  while (!targets.empty()) {
    Batch<Capacity> batch{};
    int64_t blocks = 0;
    for (; !targets.empty() && batch.size < Capacity; targets = targets.subspan(1)) {
      if (wide_dtype(targets[0].parameter.dtype) != dtype_of<A>()) continue;
      blocks += ceil_div(targets[0].count, kElementsPerBlock);
      batch.targets[batch.size] = targets[0];
      batch.block_ends[batch.size++] = static_cast<unsigned>(blocks);
    }
    if (blocks > 0) launch(queue, update_kernel<A, Capacity>, {blocks, kThreads, sizeof(Updater<A>)}, batch, rule, lr);
  }
}

}  // namespace

void update(Queue& queue, const UpdateRule& rule, const double* lr, std::span<const UpdateTarget> targets) {
  // f64 has a kernel of its own, because its registers would slow the others down.
  for (const DType dtype : {DType::f32, DType::f64}) {
    with_wide_float_type(dtype, [&](auto type) {
      using A = decltype(type);
      targets.size() <= kFewTargets ? update_in_batches<A, kFewTargets>(queue, rule, lr, targets)
                                    : update_in_batches<A, kManyTargets>(queue, rule, lr, targets);
    });
  }
}

}  // namespace norma::gpu
