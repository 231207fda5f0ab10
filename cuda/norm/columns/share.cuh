// One thread's share of a slice: a few neighbouring columns, at every threads_y-th position.
#pragma once

#include "cuda/norm/columns/slice.cuh"

namespace norma::gpu {

template <class Config, class Job>
class Share {
  using In = typename Config::In;
  using Acc = typename Config::Acc;
  static constexpr int V = Config::kColumns;

 public:
  NORMA_DEVICE Share(const ColumnParams<Job>& params, const Slice& slice, const Tables<Config>& tables)
      : params(params), slice(slice), tables(tables), tiling_(params.plan.tiling) {
    thread_y = static_cast<int>(tiling_.by_threads_x.quotient_of(threadIdx.x));
    const int64_t start = slice.offset + thread_y * params.job.all_channels();
    column_ = (threadIdx.x - thread_y * tiling_.threads_x) * V - static_cast<int>(start & (Config::kVector - 1));
    offset_ = start + column_;
    const auto below = [&](int column) { return (1U << min(max(column - column_, 0), V)) - 1; };
    valid = thread_y < tiling_.threads_y ? below(slice.columns) & ~below(0) : 0;
  }

  /// The column of an element in the slice. One that is not valid goes along with its nearest neighbour.
  NORMA_DEVICE int column(int e) const { return min(max(column_ + e, 0), slice.columns - 1); }
  NORMA_DEVICE int group(int e) const { return static_cast<int>(column(e) * tiling_.group_factor >> kGroupShift); }

  /// The statistics and parameters of the thread's columns, as the formulas take them.
  template <bool NearZero = false>
  struct Coefficients {
    static constexpr bool kNearZero = NearZero;
    Pack<typename Tables<Config>::Group, V> groups;
    Pack<Affine<Acc>, V> parameters;

    NORMA_DEVICE const StatsOf<Config>& stats(int e) const { return groups[e].stats; }
    NORMA_DEVICE Acc weight(int e) const { return parameters[e].weight; }
    NORMA_DEVICE Acc bias(int e) const { return parameters[e].bias; }
  };

  NORMA_DEVICE Coefficients<> coefficients() const {
    Coefficients<> loaded{make_pack<V>([&](int e) { return tables.group(group(e)); })};
    if constexpr (!Config::kPerPosition) {
      const bool per_group = has_weight_per_group<Config>(params.plan);
      loaded.parameters = make_pack<V>([&](int e) { return tables.parameters(per_group ? group(e) : column(e)); });
    }
    return loaded;
  }
  /// The same, with the weight and the bias that a position may have.
  template <bool NearZero>
  NORMA_DEVICE Coefficients<NearZero> at_position(Coefficients<NearZero> coefficients, int position) const {
    if constexpr (Config::kPerPosition)
      coefficients.parameters = make_pack<V>([&](int) { return tables.parameters(position); });
    return coefficients;
  }

  /// The thread's elements at one position.
  struct Piece {
    int position;
    const char* staged;
    int64_t offset;
    unsigned padded = 0, valid = kAll<V>;
  };

  NORMA_DEVICE Piece first_piece() const {
    const char* staged = shared_memory() + params.plan.shared_memory.staging_offset;
    return {thread_y, staged + threadIdx.x * sizeof(Raw<In, V>), offset_};
  }
  NORMA_DEVICE void advance(Piece& piece) const {
    piece.position += tiling_.threads_y;
    piece.staged += tiling_.threads_y * tiling_.packs * kPackBytes;
    piece.offset += tiling_.threads_y * params.job.all_channels();
  }

  /// Calls body(piece) for each position, with a copy of the body that knows that there is no mask.
  template <class Body>
  NORMA_DEVICE void each_usual_piece(Body body, unsigned stored = kAll<V>) const {
    if (valid == 0) return;
    Piece piece = first_piece();
    piece.valid = stored;
    // Two at a time, so that their arithmetic overlaps.
#pragma unroll 1
    while (piece.position + tiling_.threads_y < slice.positions) {
      each_element<2>([&](int) {
        body(piece);
        advance(piece);
      });
    }
    if (piece.position < slice.positions) body(piece);
  }

  /// The same for any slice.
  template <class Body>
  NORMA_DEVICE void each_piece(Body body) const {
    if (valid == 0) return;
    Piece piece = first_piece();
    piece.valid = valid;
#pragma unroll 1
    for (; piece.position < slice.positions; advance(piece)) {
      piece.padded = is_masked() && tables.is_padding(piece.position) ? kAll<V> : 0;
      body(piece);
    }
  }

  /// Calls body(piece, coefficients, options), as a whole warp. The usual input has a copy of the body for each
  /// activation, in which the options are constants, and x̂ takes one instruction.
  template <class Body>
  NORMA_DEVICE void each_piece_with_coefficients(Body body) const {
    const Norm& norm = params.job;
    const Coefficients<> any = coefficients();
    const auto with = [&](const auto& c, const Norm& options) {
      return [&](const Piece& piece) { body(piece, at_position(c, piece.position), options); };
    };
    // A norm that does not centre has few copies of the body, and can afford one for edges.
    const bool has_copy = !std::is_same_v<In, double> && !is_masked() && !(Config::kCentred && tiling_.unaligned);
    bool is_easy = has_copy;
    each_element<V>([&](int e) { is_easy &= is_near_zero(any.stats(e)); });
    if (!__all_sync(kWholeWarp, is_easy)) return each_piece(with(any, norm));
    const Coefficients<true> c{any.groups, any.parameters};
    if constexpr (Config::kMaskOrSilu) {
      if (norm.silu) return each_usual_piece(with(c, Norm{.silu = true}));
      if (norm.relu) return each_usual_piece(with(c, Norm{.relu = true}));
    } else if constexpr (!Config::kCentred) {
      if (tiling_.unaligned) return each_usual_piece(with(c, Norm{}), valid);
    }
    each_usual_piece(with(c, Norm{}));
  }

  NORMA_DEVICE Pack<Acc, V> x(const Piece& piece) const { return load_pack<Acc, In, V>(piece.staged); }

  template <bool NearZero>
  NORMA_DEVICE Pack<Acc, V> y(const Piece& piece, const Coefficients<NearZero>& c, const Norm& options) const {
    Pack<Acc, V> y = output_of<Config>(x(piece), c, piece.padded, options);
    if (Config::kMaskOrSilu && options.relu) each_element<V>([&](int e) { y[e] = y[e] < 0 ? 0 : y[e]; });
    return y;
  }

  template <bool NearZero>
  NORMA_DEVICE GradInputs<Acc, V> grad_inputs(const Piece& piece, const Coefficients<NearZero>& c,
                                              const Norm& options) const {
    const Pack<Acc, V> dy = load_pack<Acc, In, V>(piece.staged + params.plan.shared_memory.tensor_bytes);
    GradInputs<Acc, V> inputs = grad_inputs_of<Config>(x(piece), dy, c, piece.padded, options);
    if (Config::kMaskOrSilu && options.relu) {
      each_element<V>(
          [&](int e) { inputs.dy[e] = fma(inputs.x_hat[e], c.weight(e), c.bias(e)) <= 0 ? 0 : inputs.dy[e]; });
    }
    return inputs;
  }

  NORMA_DEVICE bool is_masked() const { return Config::kMaskOrSilu && params.job.padding != nullptr; }

  const ColumnParams<Job>& params;
  const Slice slice;
  const Tables<Config> tables;
  int thread_y;
  unsigned valid;  // a bit for each of the thread's columns that is in the slice

 private:
  /// Whether x·r − mean·r is accurate enough. With a mean of at most two standard deviations, it loses one bit, and
  /// 16-bit types can spare more. It would not be exactly zero in a constant group, whose variance is below eps.
  NORMA_DEVICE bool is_near_zero(const StatsOf<Config>& stats) const {
    if (!Config::kCentred || stats.centre == 0) return stats.scale == 1;
    const bool varies = stats.r * stats.r * params.job.template as<Acc>().eps < Acc(0.5);
    return stats.scale == 1 && varies && abs(stats.centre * stats.r) <= (sizeof(In) == 2 ? 8 : 2);
  }

  const ColumnTiling& tiling_;
  int column_;  // of the first element, which is negative if that lies before the slice
  int64_t offset_;
};

/// Writes the thread's share of y.
template <class Config>
NORMA_DEVICE void write_share(const Share<Config, NormForward>& share) {
  auto* y = static_cast<typename Config::In*>(share.params.job.y);
  share.each_piece_with_coefficients([&](const auto& piece, const auto& c, const Norm& options) {
    store_pack(y + piece.offset, share.y(piece, c, options), piece.valid);
  });
}

/// Writes the thread's share of dx.
template <class Config>
NORMA_DEVICE void write_share(const Share<Config, NormBackward>& share) {
  auto* dx = static_cast<typename Config::In*>(share.params.job.dx);
  if (dx == nullptr) return;
  share.each_piece_with_coefficients([&](const auto& piece, const auto& c, const Norm& options) {
    const auto dx_terms = [&](int e) { return c.groups[e].dx_terms; };
    store_pack(dx + piece.offset,
               input_grad_of<Config>(share.grad_inputs(piece, c, options), c, dx_terms, piece.padded, options),
               piece.valid);
  });
}

}  // namespace norma::gpu
