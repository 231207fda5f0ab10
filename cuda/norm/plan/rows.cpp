// The plan of the row kernels whose blocks are short-lived.
#include "cuda/norm/plan/row_planner.hpp"

namespace norma::gpu {
namespace {

constexpr int kMaxPacks = 16;

class OneShotPlanner : RowPlanner {
 public:
  explicit OneShotPlanner(const RowPlanner& start) : RowPlanner(start) {}

  RowPlan plan() {
    cut_for_one_shot();
    plan_one_shot();
    return plan_;
  }

 private:
  /// In a short ragged row, the packs at the ends would be most of the work.
  void consider_scalar() {
    constexpr int kThreadBytes = 280;  // of shared memory, with which three quarters of a processor's threads fit
    const bool is_tiny = packs_to_fill(512) == 0 && tuning_.packs == 0;
    const int widest = is_tiny ? pack_ : kThreadBytes / (pass_.staged + 1) / size_of(norm_.x_dtype);
    const bool has_kernel =
        !norm_.has_mask_or_silu() && !pass_.from_output && norm_.x_dtype == norm_.y_dtype && pack_ >= 4;
    plan_.scalar = has_kernel && plan_.ragged && plan_.segments == 1 && plan_.width <= widest && tuning_.crew == 0;
    if (!plan_.scalar) return;
    plan_.crew = 1;
    plan_.gathers = true;
    plan_.shifted_pitch = 0;
    cut_pieces(1, static_cast<int>(cover_));
  }

  /// A thread's start costs about as much as four packs, and more if its rows are ragged. Yet a short block ends
  /// sooner, which balances the processors better, unless all blocks are resident at once.
  int usual_packs() const {
    if (plan_.ragged) return pass_.staged == 1 && pack_ == 8 ? 12 : 8;
    if (pass_.staged == 1 && cover_ > 256 && packs_to_fill(512) <= 12) return 12;
    return pass_.staged == 1 && ((cover_ > 16 && cover_ <= int64_t{6} * 32) || plan_.segments > 1) ? 6 : 4;
  }

  /// Parameters that do not stay in L2 from row to row would cost as much to read as a second pass.
  bool has_huge_parameters() const {
    return plan_.per_element && norm_.rows() > 2 && plan_.width * size_of(norm_.x_dtype) > (8 << 20);
  }

  void cut_for_one_shot() {
    plan_.gathers = plan_.ragged;  // until the crew is known
    const int packs = std::min({kMaxPacks, packs_that_fit(most_threads(256), 1),
                                chosen(tuning_.packs, std::clamp<int64_t>(packs_to_fill(512), 1, usual_packs()))});
    consider_scalar();
    if (!plan_.scalar) choose_crew(packs);
    if (!plan_.scalar && !fit_one_block(packs)) return cut_into_slices(packs);
    const int usual_threads = whole_team() > 32 ? 128 : (plan_.ragged ? 64 : 256);
    form_teams(whole_team(), std::min(most_threads(usual_threads), plan_.scalar ? 128 : 256));
    const int steps = std::min(packs, packs_that_fit(plan_.threads, 1)) / plan_.packs;
    plan_.warp_steps = plan_.team <= 32 ? std::max(1, steps) : 1;
  }

  /// One block takes the row if it can, with more packs for each thread if it must, and as a last resort alone on
  /// its processor. Even that is faster than waiting for other blocks.
  bool fit_one_block(int packs) {
    const int64_t usual_pieces = std::max<int64_t>(1, (cover_ + int64_t{16} * packs) / (int64_t{32} * packs));
    for (const int blocks : {4, 2, 1}) {
      const int threads =
          std::min(most_threads(resident_threads()), resident_threads() / std::max(blocks, pass_.backward ? 2 : 1));
      const int64_t pieces = std::min(usual_pieces, threads / plan_.crew / plan_.segments);
      if (pieces == 0) continue;
      const auto used = static_cast<int>(round_up<int64_t>(pieces * plan_.segments * plan_.crew, 32));
      const int wanted = tuning_.packs != 0 ? packs + packs / 2 : (blocks == 4 ? 3 * packs / 2 : kMaxPacks);
      const int most_packs = std::min(wanted, packs_that_fit(std::max(used, 256 / blocks), blocks));
      if (pieces * plan_.crew * most_packs < cover_) continue;
      cut_pieces(pieces, most_packs);
      if (plan_.packs <= packs_that_fit(std::max(whole_team(), 256), 1)) return true;
    }
    return false;
  }

  /// A slice waits for the others, so it takes more data to keep memory busy.
  void cut_into_slices(int packs) {
    const int warps = most_threads(has_huge_parameters() ? 128 : 256) / 32;
    if (tuning_.packs == 0 && packs == usual_packs() && plan_.crew == 32) {
      packs = std::min(pass_.backward || has_huge_parameters() ? 8 : 12, packs_that_fit(32 * warps, 3));
    }
    packs = std::min(packs, packs_that_fit(32 * warps, 1));
    choose_crew(packs);
    const int64_t pieces = ceil_div(cover_, int64_t{plan_.crew} * packs);
    cut_pieces(plan_.segments == 1 && plan_.crew == 32 ? round_up<int64_t>(pieces, warps) : pieces, packs);
    const int64_t row_warps = ceil_div<int64_t>(lanes_of_row(), 32);
    const auto team = static_cast<int>(32 * ceil_div(row_warps, ceil_div(row_warps, warps)));
    form_teams(team, team);
  }

  void plan_one_shot() {
    plan_.sweep = norm_.rows();
    plan_.bundles = ceil_div(norm_.rows(), int64_t{plan_.teams} * plan_.warp_steps);
    const bool trades = can_trade() && !has_huge_parameters();
    lay_out_shared_memory(trades);
    const int64_t resident = trades ? resident_blocks(properties_, resident_threads(), plan_) : 0;
    choose_strategy(plan_, resident, tuning_);
    // While blocks wait for each other, L2 fetches for those that start a third of a wave later. More would not stay
    // there, and parameters for each element would queue behind it.
    if (plan_.strategy == Strategy::exchange && !plan_.per_element) {
      plan_.lookahead = (resident + plan_.slices) / (3 * plan_.slices) * plan_.width;
    }
    if (plan_.strategy == Strategy::two_pass) lay_out_shared_memory(false);
    plan_.sums = plan_sums(norm_, norm_.samples, plan_.group_weight ? 1 : plan_.pieces, properties_);
  }
};

}  // namespace

RowPlan plan_rows(const Norm& norm, const Pass& pass, const DeviceProperties& properties, const Tuning& tuning) {
  const RowPlanner start(norm, pass, properties, tuning);
  return start.loops() ? plan_row_loop(start) : OneShotPlanner(start).plan();
}

}  // namespace norma::gpu
