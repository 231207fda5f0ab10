// From the sums of a slice to the statistics or the projection of its group, for rows and columns alike.
#pragma once

#include "cuda/norm/formulas.cuh"
#include "cuda/norm/mailbox.cuh"
#include "cuda/norm/params.cuh"

namespace norma::gpu {

template <bool Centred, class Total, class A, class Index>
NORMA_DEVICE Pair<A> merge(const Pair<A>* parts, Index count, ThreadGroup& team, const Norm& /*norm*/) {
  return sum_pairs<Total>(parts, count, team);
}
template <bool Centred, class Total, class A, class Index>
NORMA_DEVICE Moments<A> merge(const Moments<A>* parts, Index count, ThreadGroup& team, const Norm& norm) {
  return compute_moments<A, Centred>(Parts<A, Total, ThreadGroup, Index>{parts, count, team}, norm);
}

/// A team's place among the groups that its block has a slice of.
struct Seat {
  int64_t first_group;
  int groups, index;
  bool leads;  // this thread speaks for a group that exists
};

template <class K, class Launch, class Part>
NORMA_DEVICE void send(const Launch& launch, const Seat& seat, unsigned slice, const Part& part) {
  if (!seat.leads) return;
  const int64_t index = (seat.first_group + seat.index) * launch.plan.slices + slice;
  if (launch.phase == Phase::reduce) {
    static_cast<Part*>(launch.parts)[index] = part;
  } else {
    Mailbox<typename K::A, Part, K::kCentred>(launch.parts).post(index, part);
  }
}

/// Sets `whole` from the parts of all slices, unless some are late. `team` is within one warp.
template <class K, class Launch, class Part>
NORMA_DEVICE bool receive(const Launch& launch, const Seat& seat, ThreadGroup team, int patience, Part& whole) {
  using A = typename K::A;
  const auto slices = static_cast<int>(launch.plan.slices);
  auto* parts = reinterpret_cast<Part*>(shared_memory() + kThreadGroupSharedBytes);
  const Mailbox<A, Part, K::kCentred> mailbox(launch.parts);
  if (!mailbox.collect(seat.first_group * slices, seat.groups * slices, parts, patience)) return false;
  whole = merge<K::kCentred, A>(parts + seat.index * slices, seat.index < seat.groups ? slices : 0, team, launch.job);
  return true;
}

/// The turns of a block that lives for one slice. Blocks start in order, so in practice the others of its exchange
/// come at once. Nothing guarantees that: if they do not, it sums their slices itself and returns to its own.
template <class K, class Launch>
class Turns {
 public:
  NORMA_DEVICE explicit Turns(const Launch& launch) : launch_(launch), item_(launch.template item<K>(blockIdx.x)) {}

  /// Calls attempt(item) until that returns true.
  template <class Attempt>
  NORMA_DEVICE void run(Attempt attempt) {
    while (!attempt(item_) && !K::kWhole && launch_.phase != Phase::reduce) {
      const auto slices = static_cast<unsigned>(launch_.plan.slices);
      item_.slice = item_.slice + 1 == slices ? 0 : item_.slice + 1;
      at_own_ = item_.slice == blockIdx.x % slices;
      __syncthreads();
    }
  }

  /// Turns the slice's part into the group's. False if the attempt ends here.
  template <class Part>
  NORMA_DEVICE bool complete(const Seat& seat, const ThreadGroup& team, Part& part) const {
    if (!launch_.template is_sliced<K>()) return true;
    send<K>(launch_, seat, item_.slice, part);
    return launch_.phase != Phase::reduce && at_own_ && receive<K>(launch_, seat, team, launch_.plan.patience, part);
  }

 private:
  const Launch& launch_;
  Item item_;
  bool at_own_ = true;
};

/// Saves Σdy and Σdy·x̂ as partial gradients if this thread `writes`, and returns their share of Σg and Σg·x̂.
template <bool Centred, class Launch, class A>
NORMA_DEVICE Pair<A> weigh(const Launch& launch, Pair<A> sums, A weight, int64_t partial, bool writes) {
  if (writes && launch.dweight) launch.dweight.store_float(partial, sums.second);
  if (Centred && writes && launch.dbias) launch.dbias.store_float(partial, sums.first);
  return {rounded_product(sums.first, weight), sums.second * weight};
}

}  // namespace norma::gpu
