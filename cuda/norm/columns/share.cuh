// One thread's share of a slice: a few neighbouring columns, at every threads_y-th position.
#pragma once

#include "cuda/norm/columns/slice.cuh"

namespace norma::gpu {

/// Where a thread is among those that sum a slice, or among those that write it.
struct ThreadPlace {
  int rank, y, x;

  NORMA_DEVICE ThreadPlace(const ColumnTiling& tiling, int rank)
      : rank(rank), y(rank / tiling.threads_x), x(rank - y * tiling.threads_x) {}
};

template <class Config, class Job>
class Share {
  using In = typename Config::In;
  using Acc = typename Config::Acc;
  static constexpr int V = Config::kColumns;

 public:
  NORMA_DEVICE Share(const ColumnParams<Job>& params, const Slice& slice, const Tables<Config>& tables,
                     const char* stage, ThreadPlace place)
      : params(params), slice(slice), tables(tables), place(place), stage_(stage), tiling_(params.plan.tiling) {
    const int64_t start = slice.offset + place.y * params.job.all_channels();
    column_ = place.x * V - static_cast<int>(start & (Config::kVector - 1));
    offset_ = start + column_;
    const auto below = [&](int column) { return (1U << min(max(column - column_, 0), V)) - 1; };
    valid = place.y < tiling_.threads_y ? below(slice.columns) & ~below(0) : 0;
  }

  /// The column of an element in the slice. One that is not valid goes along with its nearest neighbour.
  NORMA_DEVICE int column(int e) const { return min(max(column_ + e, 0), slice.columns - 1); }
  NORMA_DEVICE int group(int e) const { return static_cast<int>(column(e) * tiling_.group_factor >> kGroupShift); }

  /// The statistics and parameters of the thread's columns, as the formulas take them.
  struct Coefficients {
    Pack<typename Tables<Config>::Group, V> groups;
    Pack<Affine<Acc>, V> parameters;

    NORMA_DEVICE const StatsOf<Config>& stats(int e) const { return groups[e].stats; }
    NORMA_DEVICE Acc weight(int e) const { return parameters[e].weight; }
    NORMA_DEVICE Acc bias(int e) const { return parameters[e].bias; }
  };

  NORMA_DEVICE Coefficients coefficients() const {
    Coefficients loaded{make_pack<V>([&](int e) { return tables.group(group(e)); })};
    if constexpr (!Config::kPerPosition) {
      const bool per_group = has_weight_per_group<Config>(params.plan);
      loaded.parameters = make_pack<V>([&](int e) { return tables.parameters(per_group ? group(e) : column(e)); });
    }
    return loaded;
  }
  /// The same, with the weight and the bias that a position may have.
  NORMA_DEVICE Coefficients at_position(Coefficients coefficients, int position) const {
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

  NORMA_DEVICE Piece first_piece() const { return {place.y, stage_ + place.rank * sizeof(Raw<In, V>), offset_}; }
  NORMA_DEVICE void advance(Piece& piece) const {
    piece.position += tiling_.threads_y;
    piece.staged += tiling_.threads_y * tiling_.packs * kPackBytes;
    piece.offset += tiling_.threads_y * params.job.all_channels();
  }

  /// Calls body(piece) for each position. Without edges or a mask, that is a copy of the body that knows it.
  template <class Body>
  NORMA_DEVICE void each_piece(Body body) const {
    is_rare() ? each_rare_piece(body) : each_usual_piece(body);
  }

  /// Calls body(piece, options). Each usual activation has a copy of the body, in which the options are constants.
  template <class Body>
  NORMA_DEVICE void each_piece_with_options(Body body) const {
    const Norm& norm = params.job;
    if (is_rare()) return each_rare_piece([&](const Piece& piece) { body(piece, norm); });
    if constexpr (Config::kMaskOrSilu) {
      if (norm.silu) return each_usual_piece([&](const Piece& piece) { body(piece, Norm{.silu = true}); });
      if (norm.relu) return each_usual_piece([&](const Piece& piece) { body(piece, Norm{.relu = true}); });
    }
    each_usual_piece([&](const Piece& piece) { body(piece, Norm{}); });
  }

  NORMA_DEVICE Pack<Acc, V> x(const Piece& piece) const { return load_pack<Acc, In, V>(piece.staged); }

  NORMA_DEVICE Pack<Acc, V> y(const Piece& piece, const Coefficients& c, const Norm& options) const {
    Pack<Acc, V> y = output_of<Config>(x(piece), c, piece.padded, options);
    if (Config::kMaskOrSilu && options.relu) each_element<V>([&](int e) { y[e] = y[e] < 0 ? 0 : y[e]; });
    return y;
  }

  NORMA_DEVICE GradInputs<Acc, V> grad_inputs(const Piece& piece, const Coefficients& c, const Norm& options) const {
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
  const ThreadPlace place;
  unsigned valid;  // a bit for each of the thread's columns that is in the slice

 private:
  NORMA_DEVICE bool is_rare() const { return std::is_same_v<In, double> || tiling_.unaligned || is_masked(); }

  /// Two at a time, so that their arithmetic overlaps.
  template <class Body>
  NORMA_DEVICE void each_usual_piece(Body body) const {
    if (valid == 0) return;
    Piece piece = first_piece();
#pragma unroll 1
    while (piece.position + tiling_.threads_y < slice.positions) {
      each_element<2>([&](int) {
        body(piece);
        advance(piece);
      });
    }
    if (piece.position < slice.positions) body(piece);
  }

  template <class Body>
  NORMA_DEVICE void each_rare_piece(Body body) const {
    if (valid == 0) return;
    Piece piece = first_piece();
    piece.valid = valid;
#pragma unroll 1
    for (; piece.position < slice.positions; advance(piece)) {
      piece.padded = is_masked() && tables.is_padding(piece.position) ? kAll<V> : 0;
      body(piece);
    }
  }

  const char* stage_;
  const ColumnTiling& tiling_;
  int column_;  // of the first element, which is negative if that lies before the slice
  int64_t offset_;
};

/// Writes the thread's share of y.
template <class Config>
NORMA_DEVICE void write_share(const Share<Config, NormForward>& share) {
  const auto coefficients = share.coefficients();
  auto* y = static_cast<typename Config::In*>(share.params.job.y);
  share.each_piece_with_options([&](const auto& piece, const Norm& options) {
    store_pack(y + piece.offset, share.y(piece, share.at_position(coefficients, piece.position), options), piece.valid);
  });
}

/// Writes the thread's share of dx.
template <class Config>
NORMA_DEVICE void write_share(const Share<Config, NormBackward>& share) {
  auto* dx = static_cast<typename Config::In*>(share.params.job.dx);
  if (dx == nullptr) return;
  const auto coefficients = share.coefficients();
  share.each_piece_with_options([&](const auto& piece, const Norm& options) {
    const auto c = share.at_position(coefficients, piece.position);
    const auto dx_terms = [&](int e) { return c.groups[e].dx_terms; };
    store_pack(dx + piece.offset,
               input_grad_of<Config>(share.grad_inputs(piece, c, options), c, dx_terms, piece.padded, options),
               piece.valid);
  });
}

}  // namespace norma::gpu
