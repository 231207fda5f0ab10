// The piece of a tile that a block works on at a time, and how it gets to shared memory.
#pragma once

#include "core/backend/modulation.hpp"
#include "cuda/norm/columns/run.cuh"
#include "cuda/norm/formulas.cuh"
#include "cuda/norm/parameters.cuh"
#include "cuda/primitives/async_copy.cuh"

namespace norma::gpu {

/// The compile-time options of a column kernel.
template <class In, Centre Around, bool WeightPerPosition = false>
struct ColumnVariant
    : Variant<In, In, Around, Around == Centre::mean && !WeightPerPosition ? Extras::mask_or_silu : Extras::none> {
  static constexpr bool kPerPosition = WeightPerPosition;
  static constexpr int kColumns = columns_per_thread(sizeof(In));
};

struct Slice {
  int64_t offset;     // of its first element in x
  int64_t first_row;  // its first group, among those of all samples
  int64_t partial;    // where its first partial gradient goes, unless the weight is per group
  int groups, columns, positions;
  int group_width;  // the columns that each of its groups has here
  int64_t sample, first_group, first_column, first_position;
};

template <class Config, class Job>
NORMA_DEVICE Slice locate(const ColumnParams<Job>& params, BlockTask task) {
  const Job& job = params.job;
  const ColumnTiling& tiling = params.plan.tiling;
  const auto tiles = static_cast<unsigned>(tiling.tiles), chunks = static_cast<unsigned>(tiling.chunks);
  const unsigned sample = tiling.by_tiles.quotient_of(task.group_batch), tile = task.group_batch - sample * tiles;
  const unsigned band = tiling.by_chunks.quotient_of(task.slice);
  const int64_t skipped = int64_t{task.slice - band * chunks} * tiling.columns;

  Slice slice;
  slice.sample = sample;
  slice.first_group = int64_t{tile} * tiling.groups;
  slice.first_column = slice.first_group * job.channels + skipped;
  slice.first_position = int64_t{band} * tiling.positions;
  slice.first_row = sample * job.groups + slice.first_group;
  slice.offset = (sample * job.positions + slice.first_position) * job.all_channels() + slice.first_column;
  slice.groups = static_cast<int>(min(int64_t{tiling.groups}, job.groups - slice.first_group));
  slice.group_width = static_cast<int>(min(int64_t{tiling.columns}, job.channels - skipped));
  slice.columns = slice.groups * slice.group_width;
  slice.positions = static_cast<int>(min(int64_t{tiling.positions}, job.positions - slice.first_position));
  // The partial gradients are [sample, position, tile], or [band, sample, column].
  slice.partial = Config::kPerPosition ? (sample * job.positions + slice.first_position) * tiles + tile
                                       : (band * job.samples + sample) * job.all_channels() + slice.first_column;
  return slice;
}

/// An element of any floating-point dtype on its way from memory. While an SM streams x, a load takes microseconds, so
/// a thread starts all of its loads before it converts any.
class PendingElement {
 public:
  NORMA_DEVICE PendingElement(Array array, int64_t index) : array_(array) {
    if (!array) return;
    if (array.dtype == DType::f64) {
      words_ = array.as<uint2>()[index];
    } else {
      words_.x = array.dtype == DType::f32 ? array.as<unsigned>()[index] : array.as<std::uint16_t>()[index];
    }
  }

  template <class Acc>
  NORMA_DEVICE Acc get(Acc absent) const {
    if (!array_) return absent;
    return with_float_type(array_.dtype, [&](auto value) {
      memcpy(&value, &words_, sizeof value);
      return convert<Acc>(value);
    });
  }

 private:
  Array array_;
  uint2 words_ = {};
};

/// What a block knows about a slice, beside its elements.
template <class Config>
class Tables {
  using Acc = typename Config::Acc;

 public:
  struct Group {
    StatsOf<Config> stats;
    DxTerms<Acc> dx_terms;
  };
  static_assert(sizeof(Group) == kValuesPerColumnGroup * sizeof(Acc));

  NORMA_DEVICE explicit Tables(const ColumnPlan& plan) : layout_(plan.shared_memory) {}

  NORMA_DEVICE Group& group(int index) const {
    return reinterpret_cast<Group*>(shared_memory() + layout_.groups_offset)[skewed(index)];
  }
  /// Of a group, a column or a position: whichever has a weight of its own.
  NORMA_DEVICE Affine<Acc>& parameters(int index) const {
    return reinterpret_cast<Affine<Acc>*>(shared_memory() + layout_.parameters_offset)[skewed(index)];
  }
  NORMA_DEVICE bool& is_padding(int position) const {
    return reinterpret_cast<bool*>(shared_memory() + layout_.padding_offset)[position];
  }

  /// The whole block fills them with what is known before the slice is summed.
  template <class Job>
  NORMA_DEVICE void load(const ColumnParams<Job>& params, const Slice& slice) const {
    const Job& job = params.job;
    const bool per_group = has_weight_per_group<Config>(params.plan);
    const int count = Config::kPerPosition ? slice.positions : (per_group ? slice.groups : slice.columns);
    const int64_t first =
        Config::kPerPosition ? slice.first_position : (per_group ? slice.first_group : slice.first_column);
    const int known_groups = kIsBackward<Job> || params.phase == Phase::apply ? slice.groups : 0;
#pragma unroll 1
    for (int i = threadIdx.x; i < max(count, known_groups); i += blockDim.x) {
      RawStats<Acc, Config::kCentred> saved;
      DxTerms<Acc> dx_terms{};
      if (i < known_groups) {
        saved.load(job.stats, slice.first_row + i, job);
        if (kIsBackward<Job> && params.phase == Phase::apply)
          dx_terms = static_cast<const DxTerms<Acc>*>(params.dx_terms)[slice.first_row + i];
      }
      if (i < count) parameters(i) = load_parameters(job, slice.sample, first + i);
      if (i < known_groups) group(i) = {saved.get(job), dx_terms};
    }
    if (!Config::kMaskOrSilu || job.padding == nullptr) return;
    const std::uint8_t* padding = job.padding + slice.sample * job.positions + slice.first_position;
#pragma unroll 4
    for (int i = threadIdx.x; i < slice.positions; i += blockDim.x) is_padding(i) = padding[i] != 0;
  }

 private:
  NORMA_DEVICE static Affine<Acc> load_parameters(const Norm& norm, int64_t sample, int64_t index) {
    const PendingElement weight(norm.weight, index), bias(Config::kCentred ? norm.bias : Array(), index);
    if (!Config::kMaskOrSilu || !norm.is_modulated())
      return {weight.get<Acc>(1) + Acc(norm.weight_offset), bias.get<Acc>(0)};
    const int64_t own = sample * norm.all_channels() + index;
    const PendingElement pending_scale(norm.sample_scale, own), shift(norm.sample_shift, own);
    const Acc scale = pending_scale.get<Acc>(0);
    return {modulated_weight(weight.get<Acc>(1), scale), modulated_bias(bias.get<Acc>(0), scale, shift.get<Acc>(0))};
  }

  const ColumnSharedMemory& layout_;
};

/// Calls visit(tensor, offset in the staging area) for x, and in the backward pass for dy.
template <class In, class Job, class Visit>
NORMA_DEVICE void each_input(const ColumnParams<Job>& params, Visit visit) {
  visit(static_cast<const In*>(params.job.x), 0);
  if constexpr (kIsBackward<Job>) visit(static_cast<const In*>(params.job.dy), params.plan.shared_memory.tensor_bytes);
}

/// Starts the copies of the aligned packs that hold the slice. So a position whose columns start inside a pack starts
/// as far into its first pack in shared memory.
template <class In, class Job>
NORMA_DEVICE void copy_packs(const ColumnParams<Job>& params, const Slice& slice) {
  constexpr int kPack = kPackBytes / sizeof(In), kUnroll = 4;
  const Job& job = params.job;
  const ColumnTiling& tiling = params.plan.tiling;
  const int down = tiling.threads_y * (kPack / columns_per_thread(sizeof(In)));
  const int y = static_cast<int>(tiling.by_packs.quotient_of(threadIdx.x)), x = threadIdx.x - y * tiling.packs;
  const int64_t pitch = job.all_channels(), start = slice.offset + y * pitch, first = (start & -kPack) + x * kPack;
  if (y >= down || first >= start + slice.columns) return;

  const int64_t left = job.samples * job.positions * pitch - first, stride = down * pitch;
  const bool may_pass_end = (slice.positions - 1 - y) * pitch + kPack > left;
  char* const target = shared_memory() + params.plan.shared_memory.staging_offset + threadIdx.x * kPackBytes;
  const int step = down * tiling.packs * kPackBytes;
  each_input<In>(params, [&](const In* tensor, int within) {
    const In* from = keep_in_register(tensor + first);
    char* to = target + within;
    if (params.plan.async_copies && !may_pass_end) {
#pragma unroll 1
      for (int position = y; position < slice.positions; position += kUnroll * down) {
        each_element<kUnroll>([&](int i) {
          if (position + i * down < slice.positions) start_copy<In, kPack>(to, from, true);
          from += stride, to += step;
        });
      }
      return;
    }
    int64_t elements = left;
#pragma unroll 1
    for (int position = y; position < slice.positions;
         position += down, from += stride, to += step, elements -= stride) {
      if (elements >= kPack) {
        start_copy<In, kPack>(to, from, params.plan.async_copies);
      } else {
#pragma unroll 1
        for (int e = 0; e < elements; ++e) reinterpret_cast<In*>(to)[e] = load_past_l1(from + e);
      }
    }
  });
}

/// Has L2 fetch the slice of a later block, so that memory is busy while this one computes and waits.
template <class Config, class Job>
NORMA_DEVICE void look_ahead(const ColumnParams<Job>& params) {
  using In = typename Config::In;
  const auto later = blockIdx.x + static_cast<unsigned>(params.plan.exchange.lookahead);
  if (later == blockIdx.x || later >= gridDim.x || threadIdx.x >= 2 * kWarpSize) return;
  const Slice slice = locate<Config>(params, params.template task<Config>(later));
#pragma unroll 1
  for (int column = 0; column < slice.columns; column += kLineBytes / sizeof(In)) {
#pragma unroll 2
    for (int position = threadIdx.x; position < slice.positions; position += 2 * kWarpSize) {
      const int64_t offset = slice.offset + position * params.job.all_channels() + column;
      each_input<In>(params, [&](const In* tensor, int /*within*/) { prefetch_line_to_l2(tensor + offset); });
    }
  }
}

}  // namespace norma::gpu
