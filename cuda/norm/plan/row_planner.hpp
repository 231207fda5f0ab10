// What the two plans for rows share: cutting rows into runs, and laying out a warp's shared memory.
#pragma once

#include <numeric>

#include "cuda/norm/plan/rules.hpp"

namespace norma::gpu {

inline constexpr int64_t kSmallBytes = 2 << 20;     // of x: below this, launches take longer than moving it
inline constexpr int64_t kScratchBytes = 32 << 20;  // a call stays under this, or under a twentieth of x

class RowPlanner {
 public:
  RowPlanner(const Norm& norm, const Pass& pass, const DeviceProperties& properties, const Tuning& tuning)
      : norm_(norm), pass_(pass), properties_(properties), tuning_(tuning), pack_(16 / size_of(norm.x_dtype)) {
    choose_segments();
  }

  bool loops() const { return plan_.loops; }

 protected:
  void choose_segments() {
    const bool masked = norm_.padding != nullptr;
    plan_.width = norm_.width();
    plan_.elements = norm_.rows() * plan_.width;
    // Parameters for each element pay when channels are short and many samples share them. In backward they also
    // stand in for partial gradients, one for each sample and channel, that would take too much memory.
    const bool large_partials = pass_.backward && norm_.positions < 256 && norm_.samples >= 64 &&
                                norm_.samples * norm_.all_channels() * 2 * wide_bytes(norm_) > kScratchBytes * 3 / 4;
    const bool short_channels = norm_.positions == 1 || (norm_.positions <= int64_t{2} * pack_ && norm_.samples >= 8);
    plan_.group_weight = !pass_.from_output && (!pass_.parameters || norm_.channels == 1);
    plan_.per_element = pass_.from_output || (!plan_.group_weight && !masked && (short_channels || large_partials));
    plan_.loops = plan_.per_element && pass_.backward;
    plan_.segment = plan_.per_element || (plan_.group_weight && !masked) ? plan_.width : norm_.positions;
    plan_.segments = plan_.width / plan_.segment;
    plan_.ragged = plan_.segment % pack_ != 0;
    // The copies take a launch, which a small call would feel, and memory, which a huge row would.
    const int64_t pitch = round_up<int64_t>(norm_.groups * plan_.width, pack_) + int64_t{2} * pack_;
    const bool shifts =
        norm_.samples >= 32 && bytes() >= kSmallBytes && pitch * pack_ * 2 * wide_bytes(norm_) <= kScratchBytes * 3 / 4;
    if (plan_.per_element && plan_.ragged && !plan_.loops && (shifts || tuning_.shifts)) plan_.shifted_pitch = pitch;
    // A segment that starts inside a pack is covered by the aligned packs around it.
    cover_ = ceil_div(plan_.segment + pack_ - std::gcd<int64_t>(plan_.segment, pack_), pack_);
  }

  int64_t bytes() const { return plan_.elements * size_of(norm_.x_dtype); }

  /// For each thread, if `threads` threads on each processor shared the tensor.
  int64_t packs_to_fill(int threads) const {
    return norm_.rows() * plan_.segments * cover_ / (int64_t{properties_.sm_count} * threads);
  }
  int most_threads(int usual) const {
    return std::min(plan_.loops ? kMaxThreads : resident_threads(), round_up(chosen(tuning_.threads, usual), 32));
  }
  int64_t lanes_of_row() const { return plan_.segments * plan_.pieces * plan_.crew; }

  /// Cuts a segment into about `pieces` runs of at most `most_packs` for each lane.
  void cut_pieces(int64_t pieces, int most_packs) {
    const int64_t longest = int64_t{plan_.crew} * most_packs;
    // Cuts fall between cache lines, so that no two warps write one.
    const int64_t packs = pieces == 1 ? cover_ : round_up<int64_t>(ceil_div(cover_, pieces), 8);
    plan_.piece = static_cast<int>(std::min(packs, longest)) * pack_;
    plan_.pieces = ceil_div(cover_, plan_.piece / pack_);
    plan_.packs = ceil_div(plan_.piece / pack_, plan_.crew);
  }

  /// Lanes that write straight to memory stay together, to write whole sectors: two of them if the run is long
  /// enough, and more if runs start inside a sector.
  int fewest_lanes() const {
    if (cover_ < 8) return cover_ == 1 ? 1 : 2;
    return cover_ % 2 == 0 ? 4 : 8;
  }

  /// More packs for each lane spread the cost of a row's reductions.
  void choose_crew(int packs) {
    const int fewest = chosen(tuning_.crew, plan_.ragged ? 1 : fewest_lanes());
    plan_.crew = std::min(32, pow2_ceil(std::clamp<int64_t>(ceil_div(cover_, packs), std::min(fewest, 32), 32)));
    plan_.gathers = plan_.ragged && plan_.crew < 32;
  }

  void form_teams(int team, int threads) {
    plan_.team = team;
    plan_.teams = std::max(1, threads / team);
    plan_.threads = plan_.teams * team;
    plan_.warp_teams = std::max(1, 32 / team);
    plan_.slices = ceil_div(lanes_of_row(), team);
  }
  int whole_team() const {
    return static_cast<int>(lanes_of_row() <= 32 ? pow2_ceil(lanes_of_row()) : round_up<int64_t>(lanes_of_row(), 32));
  }

  /// The packs of the longest stretch of memory that a warp stages.
  int warp_packs() const {
    if (plan_.pieces > 1 && plan_.segments == 1) return plan_.piece / pack_;
    const bool whole_rows = plan_.team <= 32 && plan_.slices == 1;
    const int64_t run = std::min<int64_t>(plan_.segment, plan_.piece);
    const int64_t span = whole_rows ? plan_.width * plan_.warp_teams * plan_.warp_steps : run * (32 / plan_.crew);
    return static_cast<int>(ceil_div(span + (plan_.ragged ? pack_ - 1 : 0), pack_));
  }

  void lay_out_shared_memory(bool trades) {
    const int64_t traded = trades ? plan_.slices * part_bytes(norm_, pass_) : 0;
    plan_.staging_offset = round_up(kThreadGroupSharedBytes + static_cast<int>(traded), 128);
    plan_.tensor_bytes = warp_packs() * 16;
    const int stats_bytes = plan_.loops ? plan_.warp_teams * 4 * wide_bytes(norm_) : 0;
    plan_.stage_bytes = plan_.tensor_bytes * pass_.staged + stats_bytes;
    plan_.warp_bytes = plan_.stages * plan_.stage_bytes + (plan_.gathers ? plan_.tensor_bytes : 0);
    plan_.shared_bytes = plan_.staging_offset + plan_.threads / 32 * plan_.warp_bytes;
  }
  bool can_trade() const { return plan_.slices > 1 && plan_.slices <= kMaxTradedParts && !tuning_.two_pass; }

  /// The packs for each thread that fit a block of `threads`, with room to trade and to gather.
  int packs_that_fit(int threads, int blocks) const {
    const int room = shared_share(properties_, blocks) - (4 << 10);
    return std::max(
        1, room / (threads * 16 * (pass_.staged + (plan_.gathers ? 1 : 0))) - (plan_.ragged || plan_.loops ? 1 : 0));
  }

  int resident_threads() const {
    const bool ragged_parameters = plan_.per_element && norm_.centred && plan_.ragged && !plan_.scalar;
    return resident_row_threads(size_of(norm_.x_dtype), ragged_parameters);
  }

  const Norm& norm_;
  const Pass& pass_;
  const DeviceProperties& properties_;
  const Tuning& tuning_;
  int pack_;           // elements
  int64_t cover_ = 0;  // the packs that a segment touches
  RowPlan plan_;
};

RowPlan plan_row_loop(const RowPlanner& start);

}  // namespace norma::gpu
