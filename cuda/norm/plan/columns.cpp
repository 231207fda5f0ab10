// The size of the slices, and the choice among the strategies, for groups that are columns.
#include <cmath>
#include <optional>

#include "cuda/norm/plan/column_plan.hpp"
#include "cuda/norm/plan/column_policy.hpp"
#include "cuda/norm/plan/rules.hpp"

namespace norma::gpu {
namespace {

constexpr const ColumnPolicy& policy = kColumnPolicy;
/// These still give a row of threads to each place in a pack at which columns can start.
constexpr int kFewestThreads = 2 * kWarpSize;

/// The slices that the rules choose. The rest of a plan follows from them.
struct Slicing {
  int width;              // in bytes
  int64_t tiles;          // of all samples, with each chunk counted
  int64_t tile_bytes;     // of all inputs
  int64_t band_partials;  // what each band adds to an exchange
  int64_t bands = 1;
  bool two_pass = false;

  void cut_into(int64_t most) { bands = std::max<int64_t>(1, std::min(most, tile_bytes / policy.min_slice_bytes)); }
  int64_t partials() const { return bands * band_partials; }
};

class Rules {
 public:
  explicit Rules(const Problem& problem)
      : problem_(problem),
        // LayerNorm and L2Norm give a row the same bits in any batch, so they are planned for a large one.
        ignores_batch_(!pass_.backward && (norm_.weight_per_position || (!norm_.centred && !pass_.has_parameters))),
        samples_(ignores_batch_ ? 1 << 10 : norm_.samples),
        bytes_(double(samples_) * double(norm_.positions * norm_.all_channels()) * element_bytes(norm_) *
               pass_.input_count) {}

  Slicing choose() const {
    const Tuning& tuning = problem_.tuning;
    if (tuning.slice_bytes != 0) {
      Slicing slicing = at_width(kLineBytes);
      slicing.bands = ceil_div(slicing.tile_bytes, tuning.slice_bytes);
      slicing.two_pass = tuning.two_pass || slicing.partials() > int64_t{2} * policy.max_partials;
      return slicing;
    }
    std::optional<Slicing> slicing;
    if (!tuning.two_pass && (!fits_chip() || ignores_batch_)) slicing = several_waves();
    if (!tuning.two_pass && !slicing) slicing = one_wave();
    return slicing ? *slicing : two_passes();
  }

  /// The blocks that share an SM's threads and its shared memory.
  int blocks_per_sm(const Slicing& slicing) const {
    const int64_t slice_bytes = ceil_div(slicing.tile_bytes, slicing.bands);
    const int64_t by_memory = std::max<int64_t>(2, (device_.shared_per_sm + slice_bytes / 4) / slice_bytes);
    const int by_threads = resident_column_threads(pass_.backward) / policy.min_threads;
    // Short rings cost less than a second wave, if L2 keeps the rest.
    if (fits_chip() && blocks_for_each_sm(slicing) <= by_threads) return static_cast<int>(blocks_for_each_sm(slicing));
    return static_cast<int>(std::min<int64_t>({blocks_for_each_sm(slicing), by_memory, by_threads}));
  }

  int threads(const Slicing& slicing) const {
    const int blocks = blocks_per_sm(slicing);
    const int64_t packs = slicing.tile_bytes / slicing.bands / pass_.input_count / kPackBytes;
    const int for_work = pow2_ceil(std::clamp<int64_t>(packs / policy.packs_per_thread, 1, kMaxSliceThreads));
    const int for_sm = resident_column_threads(pass_.backward) / blocks;
    const int usual = is_small() ? policy.small_threads_per_sm / blocks : std::min(for_work, for_sm);
    const int threads = tuned_or(problem_.tuning.threads, std::max(usual, policy.min_threads));
    return std::clamp(threads / kWarpSize * kWarpSize, kFewestThreads, kMaxSliceThreads);
  }

  /// Of more than two blocks. A large backward pass is faster if its blocks start one by one.
  bool suits_clusters() const { return !pass_.backward || is_small(); }

 private:
  double rings() const { return double(device_.shared_per_sm) * device_.sm_count; }
  int few_partials() const { return pass_.backward ? policy.max_partials : policy.few_partials; }
  bool is_small() const { return bytes_ <= double(device_.sm_count) * policy.small_bytes_per_sm; }
  /// Whether a second sweep finds all inputs in shared memory or in L2, of which a stream keeps about half.
  bool fits_chip() const { return bytes_ <= rings() + device_.l2_bytes * 0.5; }
  int64_t blocks_for_each_sm(const Slicing& slicing) const {
    return ceil_div(slicing.tiles * slicing.bands, device_.sm_count);
  }

  /// Whole tiles of about this width. They are wider if they have few positions, and each SM still gets two.
  Slicing at_width(int least) const {
    if (norm_.all_channels() % pack_size(norm_) != 0) least *= policy.unaligned_tile_bytes / kLineBytes;
    const double for_sms = bytes_ / double(norm_.positions * pass_.input_count) / (2 * device_.sm_count);
    const int64_t for_size = policy.short_tile_bytes / norm_.positions;
    const int wide = pow2_floor(std::min(for_size, int64_t(std::min<double>(for_sms, policy.max_tile_bytes))));
    const int width = tuned_or(problem_.tuning.tile_bytes, std::max(least, wide));
    const ColumnTiling tiling = cut_columns(norm_, width, kMaxSliceThreads);
    return {width, samples_ * tiling.tiles * tiling.chunks,
            norm_.positions * tiling.across * kPackBytes * pass_.input_count, tiling.chunks * tiling.groups};
  }

  /// Slices that stay on the chip between their sweeps, in whole waves of two blocks for each SM.
  std::optional<Slicing> several_waves() const {
    const double slice_bytes = device_.shared_per_sm * policy.slice_share;
    Slicing slicing = at_width(kLineBytes);
    if (norm_.channels * element_bytes(norm_) >= int64_t{4} * slicing.width) {
      // Wider chunks of a group are fewer.
      const double width = slice_bytes / double(norm_.positions);
      slicing = at_width(pow2_floor(int64_t(std::clamp<double>(width, kLineBytes, policy.max_tile_bytes))));
    }
    const int64_t wave = 2 * int64_t{device_.sm_count};
    const int64_t waves = std::max<int64_t>(1, std::llround(bytes_ / slice_bytes / double(wave)));
    slicing.bands = std::max<int64_t>(1, waves * wave / slicing.tiles);
    if (slicing.bands == 1 && slicing.band_partials <= policy.max_partials) return slicing;
    Slicing cluster = slicing;
    cluster.bands = ceil_div(slicing.tile_bytes, int64_t(device_.shared_per_sm * policy.cluster_slice_share));
    if (!pass_.backward && element_bytes(norm_) == 2 && device_.code_version >= 90 &&
        cluster.bands <= kExchangePolicy.max_cluster)
      slicing = cluster;
    const bool is_bound_by_instructions =
        pass_.backward && norm_.silu && device_.bandwidth > policy.silu_bandwidth * device_.sm_count;
    if (is_bound_by_instructions || slicing.partials() > few_partials()) return {};
    return slicing;
  }

  /// One or two blocks for each SM, with the widest tiles whose exchange is cheap.
  std::optional<Slicing> one_wave() const {
    const int64_t sms = device_.sm_count;
    const int widest = fits_chip() ? kLineBytes : 2 * kLineBytes;
    Slicing slicing{};
    for (const int width : {widest, widest / 2}) {
      slicing = at_width(width);
      const bool is_paired = 20 * (sms % slicing.tiles) > sms;  // to leave fewer SMs idle
      slicing.cut_into((is_paired ? 2 : 1) * sms / slicing.tiles);
      const int64_t most = is_small() ? kExchangePolicy.max_cluster : slicing.bands;
      if (slicing.tile_bytes <= most * policy.small_bytes_per_sm) slicing.bands = std::min(slicing.bands, most);
      if (slicing.partials() <= few_partials() && slicing.bands <= most) break;
    }
    const bool pays = slicing.bands <= 2 || bytes_ <= rings() * policy.one_wave_rings;
    if (ignores_batch_ || !pays || slicing.partials() > policy.max_partials) return {};
    return slicing;
  }

  /// Two blocks for each SM.
  Slicing two_passes() const {
    Slicing slicing = at_width(fits_chip() ? kLineBytes : 2 * kLineBytes);
    const int64_t tiles = ignores_batch_ ? slicing.tiles / samples_ : slicing.tiles;
    slicing.cut_into(2 * int64_t{device_.sm_count} / tiles);
    slicing.two_pass = true;
    return slicing;
  }

  const Problem& problem_;
  const Norm& norm_ = problem_.norm;
  const Pass& pass_ = problem_.pass;
  const DeviceProperties& device_ = problem_.device;
  bool ignores_batch_;
  int64_t samples_;
  double bytes_;  // of all inputs
};

/// If the blocks do not fit the device, this falls back to fewer threads, and to two passes.
ColumnPlan plan_slices(const Problem& problem, const Rules& rules, Slicing slicing, int threads) {
  const auto& [norm, pass, device, tuning] = problem;
  ColumnPlan plan = cut_positions(problem, cut_columns(norm, slicing.width, threads), slicing.bands);
  const bool is_sliced = plan.slices > 1;
  const bool exchanges =
      is_sliced && !slicing.two_pass && plan.slices * plan.tiling.groups <= int64_t{2} * policy.max_partials;
  const bool suits_cluster = plan.slices == 2 || (rules.suits_clusters() && plan.threads <= policy.cluster_threads);
  plan.exchange.in_cluster = exchanges && suits_cluster && fits_cluster(problem, plan.slices);
  const int blocks = rules.blocks_per_sm(slicing), partials = exchanges ? static_cast<int>(plan.slices) : 0;
  lay_out(problem, plan, partials, is_sliced && !exchanges ? 0 : shared_bytes_for_each(device, blocks));
  // The forward pass has threads to spare, so many small blocks give up one to be read once.
  if (!is_sliced && !pass.backward && blocks > policy.many_blocks && plan.ring.slots < plan.packs_per_thread)
    lay_out(problem, plan, 0, shared_bytes_for_each(device, blocks - 1));

  const int64_t resident = resident_blocks(device, resident_column_threads(pass.backward), plan);
  if (resident == 0 && threads > kFewestThreads)
    return plan_slices(problem, rules, slicing, std::max(threads / 2, kFewestThreads));
  if (exchanges && plan.slices > resident) {
    slicing.two_pass = true;
    return plan_slices(problem, rules, slicing, threads);
  }
  plan = with_strategy(plan, exchanges ? resident : 0, tuning);
  plan.early_blocks = static_cast<unsigned>(resident);
  if (plan.blocks <= resident || plan.strategy == Strategy::two_pass) return plan;
  // In later waves, few of an SM's blocks are loading at any time, so each asks for all that it can keep.
  if (plan.packs_per_thread <= plan.ring.slots) plan.ring.ahead = plan.ring.slots;
  // Fetching ahead pays only where the blocks of a group read whole cache lines side by side.
  if (plan.tiling.chunks > 1) plan.exchange.lookahead = resident / kExchangePolicy.lookahead_wave_divisor;
  if (tuning.lookahead != 0) plan.exchange.lookahead = resident * std::max(tuning.lookahead, 0) / 4;
  return plan;
}

/// How the partial gradients are laid out.
ParameterSums plan_gradient_sums(Problem problem, const ColumnPlan& plan) {
  const Norm norm = problem.norm;
  const auto sums_of = [&](int64_t rows, int64_t count) {
    problem.norm = {.groups = count};
    return plan_parameter_sums(problem, rows, 1);
  };
  if (plan.parameters.per_group) return sums_of(norm.samples, norm.groups);
  if (norm.weight_per_position) return sums_of(plan.group_batches, norm.positions);
  if (norm.is_modulated()) return sums_of(plan.tiling.bands, norm.samples * norm.all_channels());
  return sums_of(plan.tiling.bands * norm.samples, norm.all_channels());
}

}  // namespace

ColumnPlan plan_columns(const Problem& problem) {
  const Rules rules(problem);
  const Slicing slicing = rules.choose();
  ColumnPlan plan = plan_slices(problem, rules, slicing, rules.threads(slicing));
  if (problem.pass.backward) plan.parameters.sums = plan_gradient_sums(problem, plan);
  return plan;
}

}  // namespace norma::gpu
