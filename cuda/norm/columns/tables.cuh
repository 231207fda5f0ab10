// What a block keeps in shared memory about the groups and the parameters of its slice.
#pragma once

#include "core/backend/modulation.hpp"
#include "cuda/norm/columns/slice.cuh"
#include "cuda/norm/parameters.cuh"

namespace norma::gpu {

/// A group's statistics as two multiply-adds: d = x·factor − centre, and x̂ = d·gain + offset. The factor is a power of
/// two near r, so d is exact however far the mean is from zero, and it has the size of x̂ however large or small x is.
/// Thus hard input needs no loop of its own, and the second step can be folded into whatever follows.
template <class Acc>
struct alignas(kPackBytes) Normaliser {
  Acc factor, centre, gain, offset;

  template <bool Centred>
  NORMA_DEVICE static Normaliser of(const Stats<Acc, Centred>& stats) {
    using Limits = std::numeric_limits<Acc>;
    Acc power = fmin(fmax(exponent_of(stats.r), Limits::min()), 1 / Limits::min() / Rescale<Acc>::kUp);
    if (Centred && !(abs(stats.centre * power) <= Limits::max())) power = 1;  // a huge constant group
    return {stats.scale * power, stats.centre * power, stats.r * reciprocal(power), -stats.residue * stats.r};
  }

 private:
  NORMA_DEVICE static float exponent_of(float x) { return __int_as_float(__float_as_int(x) & 0x7f800000); }
  NORMA_DEVICE static double exponent_of(double x) { return __hiloint2double(__double2hiint(x) & 0x7ff00000, 0); }
};

/// An element of any floating-point dtype on its way from memory. While an SM streams x, a load takes microseconds, so
/// a thread starts all of its loads before it converts any.
class PendingElement {
 public:
  NORMA_DEVICE PendingElement(Array array, int64_t index, bool is_wanted)
      : dtype_(array.dtype),
        size_(!array || !is_wanted ? 0 : (dtype_ == DType::f64 ? 8 : (dtype_ == DType::f32 ? 4 : 2))),
        address_(keep_in_register(array.as<char>() + index * size_)) {}

  NORMA_DEVICE void prefetch() const {
    if (size_ != 0) prefetch_line_to_l2(address_);
  }
  NORMA_DEVICE void load() {
    if (size_ == 2) half_ = *reinterpret_cast<const std::uint16_t*>(address_);
    if (size_ == 4) single_ = *reinterpret_cast<const unsigned*>(address_);
  }
  template <class Acc>
  NORMA_DEVICE Acc get(Acc absent) const {
    if (size_ == 8) return static_cast<Acc>(*reinterpret_cast<const double*>(address_));
    const float value = __uint_as_float(half_ << 16 | single_);
    return size_ == 0 ? absent : (dtype_ == DType::f16 ? to_float(F16{static_cast<std::uint16_t>(half_)}) : value);
  }

 private:
  DType dtype_;
  int size_;
  const char* address_;
  unsigned half_ = 0, single_ = 0;  // a register for each load, so that none waits for another
};

template <class Config>
class Tables {
  using Acc = typename Config::Acc;

 public:
  struct alignas(2 * sizeof(Acc)) Parameters {
    Acc weight, bias;
  };
  struct Group {
    Normaliser<Acc> normaliser;
    DxTerms<Acc> dx_terms;  // in terms of d: dx = factor·(g·gain − offset − d·slope)
    Stats<Acc, Config::kCentred> stats;

    NORMA_DEVICE void set(const Stats<Acc, Config::kCentred>& found) {
      stats = found;
      normaliser = Normaliser<Acc>::of(found);
    }
    NORMA_DEVICE void set(DxTerms<Acc> terms) {
      const Acc gain = normaliser.gain, slope = terms.slope * gain;
      dx_terms = {fma(normaliser.offset, slope, terms.offset * gain), slope * gain};
    }
  };
  static_assert(sizeof(Group) == kValuesPerColumnGroup * sizeof(Acc));

  NORMA_DEVICE Tables(const typename Config::Params& params, const Slice& slice) : params_(params), slice_(slice) {}

  NORMA_DEVICE bool has_weight_per_group() const {
    return !Config::kCentred || (!Config::kPerPosition && params_.plan.parameters.per_group);
  }
  NORMA_DEVICE int group_of(int column) const { return column * params_.plan.tiling.group_factor >> kGroupShift; }
  NORMA_DEVICE Group& group(int index) const {
    return reinterpret_cast<Group*>(shared_memory() + params_.plan.shared_memory.groups_offset)[skewed(index)];
  }
  NORMA_DEVICE Group& group_at(int column) const { return group(group_of(column)); }
  /// Of a group, a column or a position: whichever has a weight of its own.
  NORMA_DEVICE Parameters& parameters(int index) const {
    return reinterpret_cast<Parameters*>(shared_memory() + params_.plan.shared_memory.parameters_offset)[skewed(index)];
  }

  /// The whole block fills them with what is known before the slice is summed. It calls wait() before it reads
  /// anything, and meanwhile() while its first entries come.
  template <class Wait, class Meanwhile>
  NORMA_DEVICE void load(Wait wait, Meanwhile meanwhile) const {
    const auto& job = params_.job;
    const int count =
        Config::kPerPosition ? slice_.positions : (has_weight_per_group() ? slice_.groups : slice_.columns());
    const int64_t first = Config::kPerPosition
                              ? slice_.first_position()
                              : (has_weight_per_group() ? slice_.first_group() : slice_.first_column());
    const int thread = threadIdx.x;
    const int64_t row = slice_.first_row() + thread;
    const bool is_second_pass = params_.phase == Phase::apply;
    const bool has_stats = (Config::kBackward || is_second_pass) && thread < slice_.groups;
    const auto pending = [&](int i) {
      return Affine<PendingElement>{{job.weight, first + i, i < count},
                                    {job.bias, first + i, Config::kCentred && i < count}};
    };
    const auto enter = [&](int i, const Affine<PendingElement>& own) {
      parameters(i) = {own.weight.get(Acc{1}) + Acc(job.weight_offset), own.bias.get(Acc{0})};
    };

    Affine<PendingElement> own = pending(thread);
    own.weight.prefetch();
    own.bias.prefetch();
    if (Config::kBackward && has_stats) prefetch_line_to_l2(static_cast<const Acc*>(job.stats) + row * job.stat_fields);
    wait();
    RawStats<Acc, Config::kCentred> saved;
    DxTerms<Acc> dx_terms{};
    if (has_stats) saved.load(job.stats, row, job);
    if (has_stats && Config::kBackward && is_second_pass)
      dx_terms = static_cast<const DxTerms<Acc>*>(params_.dx_terms)[row];
    own.weight.load();
    own.bias.load();
    meanwhile();

    if (thread < count) enter(thread, own);
    if (has_stats) group(thread).set(saved.get(job));
    if (has_stats && Config::kBackward && is_second_pass) group(thread).set(dx_terms);
    if (count <= blockDim.x && !(Config::kHasOptions && job.is_modulated())) return;
#pragma unroll 1
    for (int i = thread + blockDim.x; i < count; i += blockDim.x) {
      own = pending(i);
      own.weight.load();
      own.bias.load();
      enter(i, own);
    }
#pragma unroll 1
    for (int i = thread; Config::kHasOptions && job.is_modulated() && i < count; i += blockDim.x) {
      const int64_t index = slice_.sample * job.all_channels() + first + i;
      PendingElement scale(job.sample_scale, index, true), shift(job.sample_shift, index, true);
      scale.load();
      shift.load();
      const auto [weight, bias] = parameters(i);
      parameters(i) = {modulated_weight(weight, scale.get(Acc{0})),
                       modulated_bias(bias, scale.get(Acc{0}), shift.get(Acc{0}))};
    }
  }

 private:
  const typename Config::Params& params_;
  const Slice slice_;
};

}  // namespace norma::gpu
