// Softmax, log_softmax, cross_entropy and their gradients, as one kernel: a row is copied to shared memory, reduced and
// written. docs/internals/memory-bound.md describes it.
#include "core/backend/softmax.hpp"
#include "cuda/ops/policy.hpp"
#include "cuda/primitives/async_copy.cuh"
#include "cuda/primitives/cluster.cuh"
#include "cuda/primitives/thread_group.cuh"

namespace norma::gpu {
namespace {

constexpr const SoftmaxPolicy& policy = kSoftmaxPolicy;
constexpr int kMostThreads = 1024;
/// Shared memory has the ThreadGroup's scratch, the block's partial for its cluster, and then the packs.
constexpr int kPacksOffset = kThreadGroupSharedBytes + kLineBytes;

struct RowPlan {
  int threads_per_row;  // in one block
  int slices = 1;       // the blocks of a row, which are a cluster if they have sums to exchange
  int packs = 0;        // of each input, that a thread holds at a time
  int alignment = 0;    // in bytes, of a row's first pack; 0 if elements move one at a time
};

/// One thread's part of a row: every `size`-th pack, and of the elements before and after the packs likewise. A thread
/// reads only the shared memory that it has filled itself, so there is no barrier. If its packs do not fit there, they
/// come in several rounds.
template <class T, bool HasDy>
class RowPart {
  using A = Wide<T>;
  static constexpr int V = kPackBytes / sizeof(T);

 public:
  NORMA_DEVICE RowPart(const Softmax& job, const RowPlan& plan, int64_t row, int rank, int size)
      : x_(job.x.as<T>() + row * job.width),
        dy_(HasDy ? job.dy.as<T>() + row * job.width : nullptr),
        rank_(rank),
        size_(size),
        round_(plan.packs * size * V) {
    const int64_t to_first_pack = (-reinterpret_cast<std::uintptr_t>(x_) & (plan.alignment - 1)) / sizeof(T);
    begin_ = plan.alignment == 0 ? job.width : std::min(to_first_pack, job.width);
    end_ = begin_ + ((job.width - begin_) & -V);
    singles_ = job.width - (end_ - begin_);
    held_ = begin_ + rank * V;
    start_round();
  }

  /// Calls visit(column, x, dy) with packs of any size. A second visit has the Direction −1, so that it starts with the
  /// round that is still held, and goes on with those that L2 is likeliest to have.
  template <int Direction, class Visit>
  NORMA_DEVICE void each(Visit visit) {
#pragma unroll 1
    for (int64_t i = rank_; i < singles_; i += size_) {
      const int64_t column = i < begin_ ? i : i + (end_ - begin_);
      visit(column, load_pack<A, T, 1>(x_ + column), load_pack<A, T, 1>((HasDy ? dy_ : x_) + column));
    }
    while (true) {
      wait_for_all_copies();
      each_held([&](int64_t column, const uint4* x, const uint4* dy) {
        visit(column, load_pack<A, T, V>(x), load_pack<A, T, V>(dy));
      });
      const int64_t next = held_ + Direction * round_;
      if (next < begin_ || next >= end_) return;
      held_ = next;
      start_round();
    }
  }

 private:
  template <class Visit>
  NORMA_DEVICE void each_held(Visit visit) const {
    uint4* place = reinterpret_cast<uint4*>(shared_memory() + kPacksOffset) + threadIdx.x;
    const auto count = static_cast<int>(std::min<int64_t>(end_ - held_, round_));
#pragma unroll 1
    for (int i = 0; i < count; i += size_ * V, place += (HasDy ? 2 : 1) * blockDim.x) {
      visit(held_ + i, place, HasDy ? place + blockDim.x : place);
    }
  }

  NORMA_DEVICE void start_round() const {
    each_held([&](int64_t column, uint4* x, uint4* dy) {
      start_copy<T, V>(x, x_ + column, true);
      if constexpr (HasDy) start_copy<T, V>(dy, dy_ + column, true);
    });
    commit_copies();
  }

  const T *x_, *dy_;
  int rank_, size_, round_;
  int64_t begin_, end_, singles_, held_;
};

/// The sums of a part of a row. The maximum is found along with the total, which is scaled down whenever that rises.
template <class T, SoftmaxOp Op>
struct RowSums {
  using A = Wide<T>;
  RowStatistics<A> statistics;
  A terms = 0;

  template <int N>
  NORMA_DEVICE void add(const SoftmaxRow<T, Op>& row, const Pack<A, N>& x, const Pack<A, N>& dy) {
    if constexpr (!is_gradient(Op)) {
      A top = statistics.top, added = 0;
      each_element<N>([&](int e) { top = fmax(top, x[e]); });
      each_element<N>([&](int e) { added += exp_for<T>(x[e] - top); });
      statistics = {top, total_under(top) + added};
    }
    if (!row.has_terms()) return;
    A added = 0;
    each_element<N>([&](int e) { added += row.term(x[e], dy[e]); });
    terms += added;
  }

  NORMA_DEVICE void merge(const SoftmaxRow<T, Op>& row, ThreadGroup& threads) {
    if constexpr (!is_gradient(Op)) {
      const A top = threads.max(statistics.top);
      statistics = {top, threads.sum(total_under(top))};
    }
    if (row.has_terms()) terms = threads.sum(terms);
  }

  /// The block must call wait_for_cluster() before it ends or comes here again.
  NORMA_DEVICE void merge_in_cluster(const SoftmaxRow<T, Op>& row, int blocks) {
    auto* own = reinterpret_cast<RowSums*>(shared_memory() + kThreadGroupSharedBytes);
    if (threadIdx.x == 0) *own = *this;
    arrive_in_cluster();
    wait_for_cluster();
    ThreadGroup warp(kWarpSize);
    *this = warp.rank() < blocks ? *in_block_of_cluster(own, warp.rank()) : RowSums{};
    arrive_in_cluster();
    merge(row, warp);
  }

  NORMA_DEVICE A total_under(A top) const { return statistics.total * exp_for<T>(statistics.top - top); }
};

NORMA_DEVICE Loss sum_over_block(Loss loss) {
  __syncthreads();  // an earlier reduction may still be reading the shared memory
  ThreadGroup block(blockDim.x, shared_memory());
  const auto [total, rows] = block.sum(SumAndCount<double>{loss.total, loss.rows});
  return {total, rows};
}

/// For cross_entropy, a grid of one block writes the mean itself. In a larger one, each block leaves its sum in
/// `losses`.
template <class T, SoftmaxOp Op>
__global__ void __launch_bounds__(kMostThreads)
    softmax_kernel(const __grid_constant__ Softmax job, const __grid_constant__ RowPlan plan, Loss* losses,
                   Fault* fault) {
  using A = Wide<T>;
  constexpr bool kReduces = Op != SoftmaxOp::cross_entropy_grad;
  ThreadGroup threads(plan.threads_per_row, shared_memory());
  const unsigned slices = plan.slices, groups = threads.groups_in_block();
  const unsigned batch = slices == 1 ? blockIdx.x : blockIdx.x / slices;
  const unsigned batches = slices == 1 ? gridDim.x : gridDim.x / slices;
  const int rank = (blockIdx.x - batch * slices) * threads.size() + threads.rank();
  Loss loss;
  wait_for_earlier_kernels();
  for (int64_t first = int64_t{batch} * groups; first < job.rows; first += int64_t{batches} * groups) {
    // A thread group with no row left goes along with its warp, on the last row.
    const bool active = first + threads.index() < job.rows;
    const int64_t index = active ? first + threads.index() : job.rows - 1;
    RowPart<T, reads_rows_of_dy(Op)> part(job, plan, index, rank, slices * threads.size());
    SoftmaxRow<T, Op> row(job, index);
    RowSums<T, Op> sums;
    if constexpr (kReduces) {
      part.template each<1>([&](int64_t, const auto& x, const auto& dy) { sums.add(row, x, dy); });
      sums.merge(row, threads);
      if (slices > 1) sums.merge_in_cluster(row, slices);
    }
    if constexpr (!is_gradient(Op)) {
      row.set_statistics(sums.statistics);
      if (active && rank == 0 && job.statistics) job.statistics.as<RowStatistics<A>>()[index] = sums.statistics;
    }
    if constexpr (Op == SoftmaxOp::cross_entropy) {
      if (active && rank == 0) loss.add(row.loss(sums.terms, fault));
    } else {
      T* out = job.out.as<T>() + index * job.width;
      part.template each<kReduces ? -1 : 1>([&](int64_t column, const auto& x, const auto& dy) {
        constexpr int N = sizeof x / sizeof(A);
        const auto label = static_cast<int>(std::min<std::uint64_t>(std::uint64_t(row.label()) - column, N + 0));
        const auto results = make_pack<N>([&](int e) { return row.result(x[e], dy[e], sums.terms, e == label); });
        if (active) store_pack(out + column, results);
      });
    }
    if (kReduces && slices > 1) wait_for_cluster();
  }
  if constexpr (Op == SoftmaxOp::cross_entropy) {
    loss = sum_over_block(loss);
    if (threadIdx.x == 0) gridDim.x == 1 ? loss.store_mean(job) : void(losses[blockIdx.x] = loss);
  }
}

__global__ void __launch_bounds__(kMostThreads)
    mean_loss_kernel(const __grid_constant__ Softmax job, const Loss* losses, int count) {
  wait_for_earlier_kernels();
  Loss loss;
  for (int i = threadIdx.x; i < count; i += kMostThreads) loss.add(losses[i]);
  loss = sum_over_block(loss);
  if (threadIdx.x == 0) loss.store_mean(job);
}

/// Whether the packs of x, of dy and of the result start at the same columns.
bool have_same_packs(const Softmax& job) {
  const auto as_x = [&](const Array& other) { return (other.as<char>() - job.x.as<char>()) % kPackBytes == 0; };
  return (job.op == SoftmaxOp::cross_entropy || as_x(job.out)) && (!reads_rows_of_dy(job.op) || as_x(job.dy));
}

/// The size of a ThreadGroup with at least `count` threads, if a block can have that many.
int thread_group_for(int64_t count) {
  if (count <= kWarpSize) return threads_for(count, kWarpSize);
  return static_cast<int>(std::min<int64_t>(round_up(count, kWarpSize), kMostThreads));
}

int inputs_of(const Softmax& job) { return reads_rows_of_dy(job.op) ? 2 : 1; }

int slices_for(const Softmax& job, int64_t row_packs, const DeviceProperties& device, int largest_cluster) {
  const int64_t short_slices = ceil_div<int64_t>(row_packs, policy.threads * policy.packs);
  if (job.op == SoftmaxOp::cross_entropy_grad) return static_cast<int>(std::min<int64_t>(short_slices, kMostThreads));
  if (!has_clusters(device)) return 1;
  const int64_t held_bytes = job.op == SoftmaxOp::cross_entropy ? 0 : row_packs * kPackBytes * inputs_of(job);
  if (held_bytes > int64_t{kPortableCluster} * policy.slice_bytes) return largest_cluster;
  const int64_t to_fill = ceil_div<int64_t>(policy.blocks_to_fill_sm * device.sm_count, job.rows);
  const int64_t wanted = std::max(ceil_div(held_bytes, policy.slice_bytes), std::min(to_fill, short_slices / 2));
  return threads_for(wanted, kPortableCluster);
}

RowPlan plan_rows(const Softmax& job, const DeviceProperties& device, int largest_cluster) {
  if (job.width <= policy.short_row) return {thread_group_for(job.width)};
  const int64_t row_bytes = job.width * size_of(job.x.dtype), row_packs = ceil_div(row_bytes, kPackBytes);
  RowPlan plan{.slices = slices_for(job, row_packs, device, largest_cluster)};
  const int64_t slice = ceil_div(row_packs, plan.slices);
  const int64_t packs =
      std::clamp<int64_t>(job.rows * row_packs / (device.sm_count * policy.threads_to_fill_sm), 1, policy.packs);
  const int64_t threads = std::clamp<int64_t>(
      ceil_div(slice, packs), row_bytes % kPackBytes == 0 ? 1 : policy.min_unaligned_threads, policy.threads);
  plan.threads_per_row = thread_group_for(threads);
  if (!have_same_packs(job)) return plan;

  plan.packs = static_cast<int>(std::min<int64_t>(ceil_div(slice, plan.threads_per_row), policy.packs));
  if (job.op != SoftmaxOp::cross_entropy && job.op != SoftmaxOp::cross_entropy_grad) {
    // These visit a row twice, so they hold all of it if they can.
    const int holders = thread_group_for(std::max(threads, ceil_div(slice * inputs_of(job), policy.most_packs)));
    const int64_t held = ceil_div(slice, holders);
    if (kPacksOffset + held * holders * inputs_of(job) * kPackBytes <= device.shared_per_block) {
      plan.threads_per_row = holders;
      plan.packs = static_cast<int>(held);
    }
  }
  plan.alignment = plan.threads_per_row >= policy.threads_for_whole_lines ? kLineBytes : kPackBytes;
  return plan;
}

Grid grid_of(const Softmax& job, const RowPlan& plan, int block_threads, int64_t most_blocks) {
  const int groups = plan.slices > 1 ? 1 : std::max(block_threads / plan.threads_per_row, 1);
  const int threads = groups * plan.threads_per_row;
  return {std::min(ceil_div(job.rows, groups), most_blocks / plan.slices) * plan.slices, dim3(threads),
          kPacksOffset + threads * plan.packs * inputs_of(job) * kPackBytes,
          job.op == SoftmaxOp::cross_entropy_grad ? 1 : plan.slices};
}

using SoftmaxKernel = void (*)(Softmax, RowPlan, Loss*, Fault*);

void mean_loss(Queue& queue, const Softmax& job, SoftmaxKernel kernel) {
  RowPlan plan = plan_rows(job, queue.properties(), kPortableCluster);
  Grid grid = grid_of(job, plan, policy.block_threads, policy.most_partial_losses);
  if (job.rows * job.width <= policy.logits_of_one_block) {
    const int threads = policy.one_block_threads;
    plan = {std::min(threads_for(plan.threads_per_row, threads), threads / threads_for(job.rows, threads)), 1,
            plan.packs == 0 ? 0 : policy.packs, std::min(plan.alignment, kPackBytes)};
    grid = grid_of(job, plan, threads, 1);
  }
  Loss* losses = queue.scratch<Loss>(grid.blocks > 1 ? grid.blocks : 0);
  launch(queue, kernel, grid, job, plan, losses, queue.context().fault());
  if (grid.blocks == 1) return;
  launch(queue, mean_loss_kernel, grid_of_thread_groups(1, kMostThreads), job, losses, grid.blocks);
}

}  // namespace

void softmax(Queue& queue, const Softmax& job) {
  SoftmaxKernel kernel = nullptr;
  with_float_type(job.x.dtype, [&](auto type) {
    with_softmax_op(job.op, [&](auto op) { kernel = softmax_kernel<decltype(type), decltype(op)::value>; });
  });
  if (job.op == SoftmaxOp::cross_entropy) return mean_loss(queue, job, kernel);
  for (const int largest_cluster : {kLargestCluster, kPortableCluster}) {
    const RowPlan plan = plan_rows(job, queue.properties(), largest_cluster);
    const Grid grid = grid_of(job, plan, policy.block_threads, kMaxBlocks);
    if (grid.cluster <= kPortableCluster || allow_large_cluster(queue, kernel, grid)) {
      return launch(queue, kernel, grid, job, plan, nullptr, nullptr);
    }
  }
}

}  // namespace norma::gpu
