#include <fmt/core.h>

#include <algorithm>

#include "cuda/norm/plan/plan.hpp"
#include "tests/bench/passes.hpp"

namespace bench {
namespace {

using norma::gpu::Tuning;

std::vector<Tuning> short_lived_candidates(std::int64_t row_bytes) {
  std::vector<Tuning> all;
  for (const int packs : {1, 2, 4, 6, 8, 12, 16}) {
    for (const int threads : {64, 128, 256, 512, 1024}) {
      if (row_bytes > 32768 && packs * threads < 512) continue;
      all.push_back({packs, threads});
      if (threads == (row_bytes <= 4096 ? 128 : 1024)) {
        for (const int quarters : {-1, 2, 4})
          all.push_back({.packs = packs, .threads = threads, .lookahead = quarters});
      }
      if (row_bytes <= 1024 && threads == 128) {
        for (const int lanes : {1, 2, 8, 16}) all.push_back({packs, threads, lanes});
      }
      if (row_bytes > 1 << 20) all.push_back({.packs = packs, .threads = threads, .two_pass = true});
    }
  }
  return all;
}

std::vector<Tuning> persistent_candidates(std::int64_t row_bytes) {
  std::vector<Tuning> all;
  for (const int pace : {-1, 88, 90, 92}) {
    for (const int stages : {2, 3}) all.push_back({.stages = stages, .pace = pace});
  }
  for (const int packs : {1, 2, 3, 4}) {
    for (const int threads : {128, 256, 384, 512}) {
      for (const int stages : {2, 3}) all.push_back({.packs = packs, .threads = threads, .stages = stages});
      if (row_bytes > 24576) {
        for (const int lag : {1, 2}) all.push_back({.packs = packs, .threads = threads, .lag = lag});
      }
      if (row_bytes > 1 << 20) all.push_back({.packs = packs, .threads = threads, .two_pass = true});
    }
  }
  return all;
}

std::vector<Tuning> column_candidates() {
  std::vector<Tuning> all;
  for (const int tile_bytes : {64, 128, 256, 512, 1024}) {
    all.push_back({.tile_bytes = tile_bytes});
    all.push_back({.tile_bytes = tile_bytes, .two_pass = true});
    for (const int threads : {128, 256, 384, 512}) {
      for (const int slice_bytes : {16 << 10, 32 << 10, 64 << 10, 128 << 10, 256 << 10, 512 << 10}) {
        all.push_back({.threads = threads, .tile_bytes = tile_bytes, .slice_bytes = slice_bytes});
      }
    }
  }
  return all;
}

}  // namespace

void tune(const std::string& key, const checks::NormCase& c, Passes& passes) {
  using checks::Kind;
  const bool columns = c.channels_last || (c.kind == Kind::weight && c.arg != 0) || (c.kind == Kind::l2 && c.arg != -1);
  const std::int64_t row_bytes = c.shape.with(0, 1).numel() / (c.kind == Kind::group ? c.arg : 1) * size_of(c.dtype);
  for (const bool backward : {false, true}) {
    const double limit = backward ? passes.stream_backward() : passes.stream_forward();
    const auto ratio_with = [&](const Tuning& tuning) {
      norma::gpu::tuning() = tuning;
      const double time = backward ? passes.backward() : passes.forward();
      norma::gpu::tuning() = {};
      return limit / time;
    };
    std::vector<std::pair<double, Tuning>> results;
    const bool persistent = backward && (c.kind == Kind::layer || c.kind == Kind::rms);
    for (const Tuning& tuning :
         columns ? column_candidates() : (persistent ? persistent_candidates : short_lived_candidates)(row_bytes)) {
      results.emplace_back(ratio_with(tuning), tuning);
    }
    std::stable_sort(results.begin(), results.end(), [](const auto& a, const auto& b) { return a.first > b.first; });
    results.insert(results.begin(), {ratio_with({}), {}});
    for (const auto& [ratio, t] : results) {
      fmt::print("{},{},{:.3f},{},{},{},{},{},{},{:d},{},{},{},{}\n", key, backward ? "bwd" : "fwd", ratio, t.packs,
                 t.threads, t.lanes_per_chunk, t.stages, t.steps, t.tile_bytes, t.two_pass, t.slice_bytes, t.lag,
                 t.pace, t.lookahead);
    }
  }
}

}  // namespace bench
