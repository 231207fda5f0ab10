// The plan of the backward kernel whose blocks loop over rows.
#include "cuda/norm/plan/row_planner.hpp"

namespace norma::gpu {
namespace {

constexpr int64_t kMaxChain = 512;  // rows whose gradients one thread adds up in f32
constexpr int kMaxStages = 8;

class LoopPlanner : RowPlanner {
 public:
  explicit LoopPlanner(const RowPlanner& start) : RowPlanner(start) {}

  RowPlan plan() {
    cut_for_loop();
    plan_loop();
    return plan_;
  }

 private:
  void cut_for_loop() {
    const int threads = most_threads(bytes() < kSmallBytes && cover_ <= 512 ? 256 : kMaxThreads);
    plan_.gathers = plan_.ragged;  // until the crew is known
    const int in_registers = packs_in_registers(size_of(norm_.x_dtype), norm_.centred, norm_.silu, pass_.from_output);
    const int most_packs = std::min({in_registers, chosen(tuning_.packs, 4), packs_that_fit(threads, 1)});
    const int64_t for_one_block = ceil_div(cover_, threads);
    const int64_t few = tuning_.packs != 0 ? most_packs : std::max(for_one_block, packs_to_fill(256));
    const int packs = static_cast<int>(std::min<int64_t>(most_packs, few));
    choose_crew(packs);
    const int64_t pieces = ceil_div(cover_, int64_t{32} * packs);
    const int warps = threads / 32;
    if (pieces <= warps) {
      // Warps that are too few for another team take a share of the work, if that shortens it.
      cut_pieces(pieces, packs);
      const int longer = plan_.packs;
      if (pieces > 1) cut_pieces(warps / (warps / pieces), packs);
      if (plan_.packs == longer) cut_pieces(pieces, packs);
      form_teams(whole_team(), pieces == 1 && !plan_.ragged ? most_threads(256) : threads);
    } else {
      const int team = most_threads(norm_.centred ? 128 : 256);
      cut_pieces(round_up<int64_t>(pieces, team / 32), packs);
      form_teams(team, team);
    }
  }

  void plan_loop() {
    // All rows of a team have the same alignment and the same parameters.
    const int64_t period = std::lcm<int64_t>(pack_ / std::gcd<int64_t>(plan_.width, pack_), norm_.groups);
    const int blocks = kMaxThreads / plan_.threads;
    const bool trades = can_trade() && properties_.cooperative;
    choose_stages(blocks, trades);
    const int64_t resident = resident_blocks(properties_, kMaxThreads, plan_);
    const int64_t resident_teams = std::max<int64_t>(1, resident / plan_.slices) * plan_.teams;
    const int64_t most_teams = fill_waves(resident_teams, period);
    // The GPU balances blocks that come in waves. For short rows, that is worth their partial gradients.
    const int64_t one_wave = ceil_div(norm_.rows(), most_teams);
    const bool in_waves = plan_.crew < 32 && !plan_.ragged && plan_.width >= 64 && norm_.groups == 1 && one_wave >= 48;
    const int64_t steps = std::min<int64_t>(kMaxChain, chosen(tuning_.steps, in_waves ? 16 : one_wave));
    plan_.sweep = std::min(norm_.rows(), round_up(ceil_div(norm_.rows(), steps), period));
    plan_.steps = static_cast<int>(ceil_div(norm_.rows(), plan_.sweep));
    plan_.bundles = ceil_div(plan_.sweep, plan_.teams);

    plan_.folds = plan_.teams > 1 && norm_.groups == 1;
    plan_.sums =
        plan_sums(norm_, plan_.folds ? plan_.bundles : plan_.sweep / norm_.groups, norm_.positions, properties_);
    plan_.column_sums = wants_column_sums();

    choose_strategy(plan_, trades && !plan_.column_sums ? resident : 0, tuning_);
    const bool exchanges = plan_.strategy == Strategy::exchange;
    plan_.cooperative = exchanges;  // a looping block cannot go back for the slice of one that has not started
    if (exchanges) plan_.blocks = std::min(plan_.blocks, resident / plan_.slices * plan_.slices);
    plan_.stages = std::min(plan_.stages, plan_.steps);
    plan_.lag = exchanges && plan_.stages >= 3 ? 1 : 0;
    lay_out_shared_memory(exchanges);
    if (!plan_.column_sums) return;
    plan_.sums = plan_sums(norm_, norm_.rows(), 1, properties_, plan_.threads);
    plan_.shared_bytes = std::max(plan_.shared_bytes, plan_.sums.shared_bytes);
  }

  /// The teams, a multiple of `period`, that fill as few waves as they can. If that rounding leaves many processors
  /// idle, another wave is worth its partial gradients.
  int64_t fill_waves(int64_t resident_teams, int64_t period) const {
    const int64_t fewest = ceil_div(norm_.rows(), resident_teams * kMaxChain);
    const auto teams_in = [&](int64_t waves) { return std::max(period, waves * resident_teams / period * period); };
    for (int64_t waves = fewest; waves < fewest + 3 && partial_bytes(teams_in(waves)) <= kScratchBytes; ++waves) {
      if (8 * teams_in(waves) >= 7 * waves * resident_teams) return teams_in(waves);
    }
    return teams_in(fewest);
  }

  int64_t partial_bytes(int64_t rows) const { return rows * plan_.width * (norm_.centred ? 2 : 1) * wide_bytes(norm_); }

  /// A small call saves a launch by them. A few huge ragged rows save a partial row for each alignment.
  bool wants_column_sums() const {
    if (norm_.groups > 1 || norm_.positions > 1 || norm_.silu || plan_.sums.rows == 1) return false;
    if (plan_.slices == 1) return bytes() < kSmallBytes && norm_.rows() <= 1024 && tuning_.steps == 0;
    return partial_bytes(plan_.sums.rows) > std::max(kScratchBytes, bytes() / 20);
  }

  /// About 32 KB of loads in flight on each processor hide the memory's latency. One more stage is being worked
  /// on, and in an exchange another is waiting for its sums.
  void choose_stages(int blocks, bool trades) {
    lay_out_shared_memory(trades);
    const int ahead = ceil_div(32 << 10, blocks * plan_.threads / 32 * plan_.stage_bytes);
    plan_.stages = std::min(kMaxStages, chosen(tuning_.stages, ahead + (trades || plan_.ragged ? 2 : 1)));
    lay_out_shared_memory(trades);
    while (plan_.stages > 1 && plan_.shared_bytes > shared_share(properties_, blocks)) {
      --plan_.stages;
      lay_out_shared_memory(trades);
    }
  }
};

}  // namespace

RowPlan plan_row_loop(const RowPlanner& start) { return LoopPlanner(start).plan(); }

}  // namespace norma::gpu
