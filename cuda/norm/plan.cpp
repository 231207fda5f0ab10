#include "cuda/norm/plan.hpp"

#include <algorithm>
#include <bit>
#include <numeric>

namespace norma::gpu {
namespace {

constexpr int kTeamSharedBytes = 512;
constexpr int kSpareSharedBytes = 8 << 10;  // for traded parts
constexpr int64_t kMaxTradedParts = 1024;
constexpr int64_t kMaxChain = 512;  // rows whose gradients one thread adds up in f32

int chosen(int tuned, int64_t usual) { return tuned != 0 ? tuned : static_cast<int>(usual); }
int pow2_ceil(int64_t n) { return static_cast<int>(std::bit_ceil(static_cast<std::uint64_t>(n))); }
int pow2_floor(int64_t n) { return static_cast<int>(std::bit_floor(static_cast<std::uint64_t>(n))); }
int wide_bytes(const Norm& norm) { return size_of(wide_dtype(norm.x_dtype)); }
int part_bytes(const Norm& norm) { return 5 * wide_bytes(norm); }

int resident_blocks(const DeviceFacts& facts, int resident_threads, const Plan& plan) {
  const int by_memory = facts.shared_per_processor / round_up(plan.shared_bytes + facts.shared_reserved, 256);
  return std::min({facts.blocks_per_processor, resident_threads / plan.threads, by_memory});
}

/// The shared memory that each of `blocks` blocks on a processor can have.
int shared_share(const DeviceFacts& facts, int blocks) {
  return std::min(facts.shared_per_block, facts.shared_per_processor / blocks / 256 * 256 - facts.shared_reserved);
}

Strategy strategy_for(const Plan& plan, int64_t resident, const DeviceFacts& facts, const Tuning& tuning) {
  if (plan.slices == 1) return Strategy::whole;
  const bool fits = plan.slices <= resident && plan.mailbox_parts <= kMaxTradedParts;
  return fits && facts.cooperative && !tuning.two_pass ? Strategy::exchange : Strategy::two_pass;
}

void set_blocks(Plan& plan, int64_t resident) {
  plan.blocks = plan.items;
  if (plan.strategy == Strategy::exchange) plan.blocks = std::min(plan.items, resident / plan.slices * plan.slices);
}

class RowPlanner {
 public:
  RowPlanner(const Norm& norm, const Pass& pass, const DeviceFacts& facts, const Tuning& tuning)
      : norm_(norm), pass_(pass), facts_(facts), tuning_(tuning), width_(16 / size_of(norm.x_dtype)) {}

  RowPlan plan() {
    // Per-element parameters are loaded once for many samples. Without those, it pays only for short channels.
    plan_.per_element =
        pass_.from_output || (norm_.channels > 1 && norm_.positions < (norm_.samples >= 8 ? 2048 : 256));
    plan_.segment = plan_.per_element ? norm_.width() : norm_.positions;
    plan_.async_copies = !tuning_.plain_copies;
    cut_into_slices();
    fill_shared_memory();
    assign_rows();
    return plan_;
  }

 private:
  int resident_threads() const {
    return resident_row_threads(plan_.per_element, norm_.gated() || norm_.x_dtype == DType::f64);
  }
  bool sums_columns() const { return plan_.per_element && pass_.parameter_grads; }

  int most_packs() const {
    if (!plan_.per_element) return norm_.gated() ? std::min(16, 64 / width_) : 16;
    return packs_in_registers(register_arrays(pass_.backward, norm_.centred, norm_.gated(), pass_.from_output),
                              size_of(norm_.x_dtype));
  }

  /// More packs spread the cost of a row's reductions. Short rows would lose more in scattered loads.
  int64_t usual_packs(int64_t cover) const {
    return std::clamp<int64_t>(ceil_div(cover, 32), 4, pass_.backward && !norm_.gated() ? 8 : 16);
  }

  void cut_into_slices() {
    // A segment that starts inside a pack is covered by the aligned packs around it.
    const int64_t head = width_ - std::gcd<int64_t>(plan_.segment, width_);
    const int64_t cover = ceil_div(plan_.segment + head, width_);
    const int64_t segments = norm_.width() / plan_.segment;
    const int64_t to_fill = norm_.rows() * segments * cover / (int64_t{facts_.processors} * 256);
    int threads = std::min(kMaxThreads, round_up(chosen(tuning_.threads, kMaxThreads), 32));
    const auto packs_that_fit = [&] {
      const int room = shared_share(facts_, plan_.per_element ? 1 : 2) - kSpareSharedBytes;
      return std::clamp(room / (16 * pass_.staged * threads), 1, most_packs());
    };
    int packs = std::min(packs_that_fit(),
                         chosen(tuning_.packs, std::clamp<int64_t>(to_fill, cover > 256 ? 2 : 1, usual_packs(cover))));

    // One block takes the segment if it can, with more packs for each thread if it must.
    if (cover > int64_t{threads} * (tuning_.packs != 0 ? packs : packs_that_fit())) {
      threads = round_up(std::min(threads, chosen(tuning_.threads, 256)), 32);
      packs = std::min(packs_that_fit(), chosen(tuning_.packs, std::clamp<int64_t>(to_fill, 4, usual_packs(cover))));
      plan_.pieces = ceil_div(cover, int64_t{threads} * packs);
    }
    plan_.slices = segments * plan_.pieces;

    const int64_t slice_packs = ceil_div(cover, plan_.pieces);
    const int64_t needed = std::min<int64_t>(threads, ceil_div(slice_packs, packs));
    if (needed > 32 || plan_.slices > 1) {
      plan_.threads = plan_.team = static_cast<int>(round_up(needed, 32));
    } else {
      // Two lanes move a whole sector of 32 bytes together.
      plan_.team =
          std::max(pow2_ceil(needed), tuning_.packs != 0 ? 1 : std::min(pass_.backward ? 4 : 2, pow2_floor(cover)));
      // Each team stages its statistics too, which the largest blocks would have no room for.
      plan_.threads = std::min({threads, 256, round_up(chosen(tuning_.threads, sums_columns() ? 256 : 128), 32)});
    }
    plan_.packs = static_cast<int>(ceil_div(slice_packs, plan_.team));
    plan_.pieces = ceil_div(cover, int64_t{plan_.team} * plan_.packs);
    plan_.slices = segments * plan_.pieces;
    plan_.mailbox_parts = plan_.slices;
  }

  /// Rows for each team, or -1 for as many as keep every block resident. Short-lived blocks balance themselves, but
  /// each loads its parameters and writes its partial gradients anew.
  int steps() const {
    if (tuning_.steps != 0) return tuning_.steps;
    if (!plan_.per_element) return plan_.slices > 1 ? -1 : 1;
    constexpr int kLeastWaves = 6;
    // A block that widens two 16-bit parameters for one team takes longer to start.
    const int rows = norm_.centred && width_ == 8 && plan_.team > 32 ? 8 : 4;
    const bool cheap_start =
        !pass_.backward && plan_.slices == 1 && norm_.positions == 1 && norm_.width() % width_ == 0;
    const int64_t resident_teams = int64_t{facts_.processors} * (resident_threads() / plan_.team);
    const bool many = norm_.rows() >= resident_teams * rows * kLeastWaves;
    return cheap_start && many && plan_.team <= 256 ? rows : -1;
  }

  void fill_shared_memory() {
    plan_.tensor_bytes = plan_.threads * plan_.packs * 16;
    plan_.stats_offset = plan_.tensor_bytes * pass_.staged;
    const int stats_bytes = pass_.backward ? plan_.threads / std::min(plan_.team, 32) * 4 * wide_bytes(norm_) : 0;
    const int stage_bytes = plan_.stage_bytes = plan_.stats_offset + stats_bytes;
    const int blocks = std::clamp(chosen(tuning_.blocks_per_processor, 32), 1,
                                  std::min(facts_.blocks_per_processor, resident_threads() / plan_.threads));
    const auto try_with = [&](bool trades) {
      const int others = kTeamSharedBytes + (trades ? static_cast<int>(plan_.slices) * part_bytes(norm_) : 0);
      // About 32 KB of loads in flight on each processor hide the memory's latency.
      const int ahead = std::clamp(ceil_div(32 << 10, blocks * stage_bytes), 1, 5);
      // Without values in registers, more blocks hide it better than more stages.
      const int64_t useful = steps() < 0 ? ceil_div(norm_.rows() * plan_.slices * plan_.team,
                                                    int64_t{facts_.processors} * blocks * plan_.threads)
                                         : steps();
      const int usual =
          plan_.per_element ? static_cast<int>(std::min<int64_t>(useful, ahead + (trades || steps() >= 8 ? 2 : 1))) : 1;
      const int wanted = std::min(8, chosen(tuning_.stages, usual));
      const int least = trades || tuning_.stages != 0 ? std::min(wanted, 3) : 1;
      const auto fitting = [&](int count) { return (shared_share(facts_, count) - others) / stage_bytes; };
      plan_.stages = std::clamp(std::max(fitting(blocks), std::min(least, fitting(1))), 1, wanted);
      plan_.lag = trades && plan_.stages >= 3 ? 1 : 0;
      plan_.staging_bytes = plan_.stages * stage_bytes;
      plan_.shared_bytes = plan_.staging_bytes + others;
      resident_ = int64_t{facts_.processors} * std::min(blocks, resident_blocks(facts_, resident_threads(), plan_));
      if (plan_.shared_bytes > facts_.shared_per_block) resident_ = 0;
    };
    try_with(plan_.slices > 1 && plan_.slices <= kMaxTradedParts);
    plan_.strategy = strategy_for(plan_, resident_, facts_, tuning_);
    if (plan_.strategy == Strategy::two_pass) try_with(false);
  }

  void assign_rows() {
    const int teams_per_block = plan_.threads / plan_.team;
    const int64_t rows = norm_.rows();
    const int64_t period =
        std::lcm<int64_t>(width_ / std::gcd<int64_t>(norm_.width(), width_), plan_.per_element ? norm_.groups : 1);
    if (steps() < 0) {
      const int64_t resident_teams = std::max<int64_t>(1, resident_ / plan_.slices) * teams_per_block;
      const int64_t waves = sums_columns() ? ceil_div(rows, resident_teams * kMaxChain) : 1;
      const int64_t most = std::max(period, waves * resident_teams / period * period);
      plan_.teams = ceil_div(rows, ceil_div(rows, most));
    } else {
      plan_.teams = ceil_div(rows, std::min<int64_t>(kMaxChain, steps()));
    }
    plan_.teams = std::min(rows, round_up(plan_.teams, period));
    plan_.elements = rows * norm_.width();
    plan_.short_steps = rows / plan_.teams;
    plan_.step_elements = plan_.teams * norm_.width();
    const int64_t bundles = ceil_div(plan_.teams, teams_per_block);
    plan_.items = bundles * plan_.slices;
    set_blocks(plan_, resident_);

    plan_.folds = teams_per_block > 1 && norm_.groups == 1;
    plan_.partial_rows = plan_.per_element ? (plan_.folds ? bundles : plan_.teams / norm_.groups) : norm_.samples;
    plan_.partial_run = plan_.per_element ? norm_.positions : plan_.pieces;
  }

  const Norm& norm_;
  const Pass& pass_;
  const DeviceFacts& facts_;
  const Tuning& tuning_;
  int width_;  // of a pack
  RowPlan plan_;
  int64_t resident_ = 0;  // blocks
};

void cut_columns(ColumnPlan& plan, const Norm& norm, int tile_bytes) {
  const int element = size_of(norm.x_dtype);
  const int64_t pack = 16 / element;
  const int64_t widest = std::min(plan.threads, 128);  // lanes
  // The fewest groups that are a whole number of packs.
  const int64_t unit = pack / std::gcd<int64_t>(norm.channels, pack);
  const bool packs = norm.all_channels() % pack == 0 && (unit == 1 || unit * norm.channels <= widest * pack);
  plan.width = packs ? static_cast<int>(pack) : 1;
  // Whole sectors of 32 bytes, if that is not too wide.
  const int64_t sector_unit = 2 * pack / std::gcd<int64_t>(norm.channels, 2 * pack);
  const int64_t step = !packs ? 1 : (sector_unit * norm.channels <= 32 * pack ? sector_unit : unit);
  const int64_t wanted = round_up(ceil_div<int64_t>(tile_bytes / element, norm.channels), step);
  const int64_t most = std::min<int64_t>(plan.threads, widest * plan.width / norm.channels) / step * step;
  plan.tile_groups = static_cast<int>(std::min(norm.groups, std::max<int64_t>(1, std::min(wanted, most))));
  plan.tiles = ceil_div(norm.groups, plan.tile_groups);
  const int64_t tile_packs = plan.tile_groups * norm.channels / plan.width;
  plan.pieces = ceil_div(tile_packs, widest);
  plan.lanes = static_cast<int>(ceil_div(tile_packs, plan.pieces));
  plan.height = static_cast<int>(std::min<int64_t>(norm.positions, plan.threads / plan.lanes));
}

ColumnPlan plan_tiles(const Norm& norm, const Pass& pass, const DeviceFacts& facts, const Tuning& tuning, bool trades) {
  ColumnPlan plan;
  plan.async_copies = !tuning.plain_copies;
  plan.threads =
      std::clamp(pow2_floor(chosen(tuning.threads, 256)), 32, facts.shared_per_block > (64 << 10) ? kMaxThreads : 256);
  // Few positions make a short tile, so it is wider.
  const int64_t usual_bytes = std::clamp<int64_t>((32 << 10) / norm.positions, trades ? 128 : 512, 2048);
  cut_columns(plan, norm, chosen(tuning.tile_bytes, usual_bytes));
  const int columns = plan.lanes * plan.width;
  plan.pitch = columns | 1;
  plan.column_team = std::clamp(pow2_floor(std::min(plan.height, plan.threads / columns)), 1, 32);
  plan.group_team = std::min(32, pow2_floor(plan.threads / plan.tile_groups));
  plan.sums_bytes = round_up(plan.height * plan.pitch * 2 * wide_bytes(norm), 16);

  const int blocks = std::clamp(chosen(tuning.blocks_per_processor, 32), 1, kMaxThreads / plan.threads);
  const int others = round_up(columns * 2 * wide_bytes(norm), 16) + round_up(plan.tile_groups * part_bytes(norm), 16);
  const int pack_bytes = plan.threads * plan.width * size_of(norm.x_dtype) * pass.staged;
  const int room = (shared_share(facts, blocks) - others - plan.sums_bytes) / pack_bytes;
  // A small tensor is spread over all processors, unless that would cut up a tile that fits one block.
  const int64_t tile_packs = ceil_div(norm.positions, plan.height);
  const int64_t to_fill = norm.samples * plan.tiles * plan.pieces * tile_packs / (int64_t{facts.processors} * blocks);
  const int64_t usual = tile_packs <= std::min(room, 32) ? tile_packs : std::clamp<int64_t>(to_fill + 1, 4, 32);
  plan.packs = std::clamp(std::min(room, chosen(tuning.packs, usual)), 1, 32);
  plan.bands = ceil_div(tile_packs, plan.packs);
  plan.packs = static_cast<int>(ceil_div(tile_packs, plan.bands));
  plan.slices = plan.bands * plan.pieces;
  plan.mailbox_parts = plan.slices * plan.tile_groups;

  // The parts of an exchange arrive where the per-column sums were.
  if (trades && plan.slices > 1 && plan.mailbox_parts <= kMaxTradedParts) {
    plan.sums_bytes = std::max(plan.sums_bytes, round_up(static_cast<int>(plan.mailbox_parts) * part_bytes(norm), 16));
  }
  plan.staging_bytes = plan.packs * pack_bytes;
  plan.shared_bytes = plan.staging_bytes + plan.sums_bytes + others;
  const bool can_trade = trades && plan.shared_bytes <= facts.shared_per_block;
  const int64_t resident = can_trade ? int64_t{facts.processors} * resident_blocks(facts, kMaxThreads, plan) : 0;
  plan.strategy = strategy_for(plan, resident, facts, tuning);
  plan.items = norm.samples * plan.tiles * plan.slices;
  set_blocks(plan, resident);
  plan.partial_rows = norm.samples * plan.bands;
  plan.partial_run = norm.weight_per_group ? norm.channels : 1;
  return plan;
}

}  // namespace

Tuning& tuning() {
  thread_local Tuning overrides;
  return overrides;
}

RowPlan plan_rows(const Norm& norm, const Pass& pass, const DeviceFacts& facts, const Tuning& tuning) {
  return RowPlanner(norm, pass, facts, tuning).plan();
}

ColumnPlan plan_columns(const Norm& norm, const Pass& pass, const DeviceFacts& facts, const Tuning& tuning) {
  const ColumnPlan once = plan_tiles(norm, pass, facts, tuning, true);
  return once.strategy != Strategy::two_pass ? once : plan_tiles(norm, pass, facts, tuning, false);
}

}  // namespace norma::gpu
