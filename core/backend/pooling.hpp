// Pooling and its gradients as a GPU's thread does them, in either layout. Each element is written once, from the
// elements that it depends on, so nothing is cleared first and nothing is atomic. The tests also run this on the CPU.
#pragma once

#include "core/backend/reduce.hpp"
#include "core/backend/window.hpp"

namespace norma::backend {

/// A pack is one position of V neighbouring channels, its lanes, which share all the work on indices. Channels last, a
/// pack moves as vectors if it is whole and starts on a multiple of `Alignment` bytes. In a row-major tensor, its lanes
/// lie a plane apart, and may be of several samples.
template <class T, int V, class Index, int Alignment>
class PoolingPacks {
  using A = Wide<T>;

 public:
  explicit PoolingPacks(const Windows& job)
      : op_(job.op),
        backward_(job.writes_image()),
        y_(job.y.as<Index>()),
        x_(job.x.as<Index>()),
        in_((backward_ ? job.windows : job.image).as<T>()),
        out_((backward_ ? job.image : job.windows).as<T>()),
        chosen_(job.chosen),
        height_(backward_ ? y_.input : y_.count),
        width_(backward_ ? x_.input : x_.count),
        in_width_(backward_ ? x_.count : x_.input),
        in_plane_(in_width_ * (backward_ ? y_.count : y_.input)),
        channels_last_(job.channels_last && job.channels > 1),
        channels_(Index(channels_last_ ? job.channels : job.planes())),
        outer_packs_(channels_last_ ? Index(job.samples) : ceil_div<Index>(channels_, V)),
        inner_packs_(channels_last_ ? ceil_div<Index>(channels_, V) : 1) {
    const auto address = [](const void* data) { return reinterpret_cast<std::uintptr_t>(data); };
    is_aligned_ = (address(in_) | address(out_) | address(chosen_) | channels_ * sizeof(T)) % Alignment == 0 &&
                  channels_ * sizeof *chosen_ % Alignment == 0;
  }

  /// Those of the tensor that is written, counted in the order of memory.
  NORMA_INLINE Index packs() const { return outer_packs_ * height_ * width_ * inner_packs_; }

  NORMA_INLINE void write_pack(Index pack) const {
    const Index position = pack / inner_packs_, row = position / width_;
    write(row / height_, span_of(y_, row % height_), span_of(x_, position % width_), pack % inner_packs_);
  }

 private:
  /// Along one axis, the element `at` is written from those in [begin, end), of which the first is tied to it by `tap`.
  struct Span {
    Index at, begin, end, tap, tap_step;
  };

  /// Pooling has no dilation, and no window that is all padding.
  NORMA_INLINE Span span_of(const AxisOf<Index>& axis, Index at) const {
    if (!backward_) {
      const Index origin = at * axis.stride - axis.padding, begin = origin < 0 ? 0 : origin;
      return {at, begin, std::min(origin + axis.kernel, axis.input), begin - origin, 1};
    }
    const Index padded = at + axis.padding, begin = padded < axis.kernel ? 0 : (padded - axis.kernel) / axis.stride + 1;
    return {at, begin, std::min(padded / axis.stride + 1, axis.count), padded - begin * axis.stride, -axis.stride};
  }

  /// Where a pack's lanes lie.
  struct Place {
    Index first, step;
    int lanes;
    bool is_vector;
  };

  template <class E>
  NORMA_INLINE static E* aligned(E* address) {
    return static_cast<E*>(__builtin_assume_aligned(address, Alignment));
  }

  template <class E, class Lane>
  NORMA_INLINE static void load(const E* tensor, const Place& place, Lane (&lanes)[V]) {
    if (place.is_vector) {
      const E* from = aligned(tensor + place.first);
      for (int i = 0; i < V; ++i) lanes[i] = convert<Lane>(from[i]);
    } else {
      // The lanes past the last channel repeat it, and are not stored.
      for (int i = 0; i < V; ++i)
        lanes[i] = convert<Lane>(tensor[place.first + std::min(i, place.lanes - 1) * place.step]);
    }
  }

  template <class E, class Lane>
  NORMA_INLINE static void store(E* tensor, const Place& place, const Lane (&lanes)[V]) {
    E raw[V];
    for (int i = 0; i < V; ++i) raw[i] = convert<E>(lanes[i]);
    if (place.is_vector) {
      E* to = aligned(tensor + place.first);
      for (int i = 0; i < V; ++i) to[i] = raw[i];
    } else {
      for (int i = 0; i < V; ++i) {
        if (i < place.lanes) tensor[place.first + i * place.step] = raw[i];
      }
    }
  }

  NORMA_INLINE void write(Index outer, const Span& down, const Span& across, Index inner) const {
    const Index channel = (channels_last_ ? inner : outer) * V;
    const int lanes = channels_ - channel < V ? int(channels_ - channel) : V;
    const auto place_of = [&](Index plane, Index position) {
      if (!channels_last_) return Place{channel * plane + position, plane, lanes, false};
      return Place{(outer * plane + position) * channels_ + channel, 1, lanes, lanes == V && is_aligned_};
    };
    const Place target = place_of(height_ * width_, down.at * width_ + across.at);

    A total[V], value[V];
    std::int32_t taken[V];
    const auto first_tap = std::int32_t(op_ == WindowOp::max ? down.tap * x_.kernel + across.tap : 0);
    for (int i = 0; i < V; ++i) {
      total[i] = op_ == WindowOp::max ? MaxOf<A>{}.best : 0;
      taken[i] = first_tap;
    }
    if (op_ == WindowOp::take) load(chosen_, target, taken);
    NORMA_ROLLED
    for (Index y = down.begin, ky = down.tap; y < down.end; ++y, ky += down.tap_step) {
      NORMA_ROLLED
      for (Index x = across.begin, kx = across.tap; x < across.end; ++x, kx += across.tap_step) {
        const Place source = place_of(in_plane_, y * in_width_ + x);
        load(in_, source, value);
        if (op_ == WindowOp::max_grad) load(chosen_, source, taken);
        add(total, taken, value, std::int32_t(ky * x_.kernel + kx));
      }
    }
    if (averages()) {
      const A taps = A(y_.kernel * x_.kernel);
      for (int i = 0; i < V; ++i) total[i] /= taps;
    }
    store(out_, target, total);
    if (op_ == WindowOp::max) store(chosen_, target, taken);
  }

  NORMA_INLINE bool averages() const { return op_ == WindowOp::mean || op_ == WindowOp::mean_grad; }

  NORMA_INLINE void add(A (&total)[V], std::int32_t (&taken)[V], const A (&value)[V], std::int32_t tap) const {
    if (op_ == WindowOp::max) {
      for (int i = 0; i < V; ++i) {
        const bool wins = exceeds(value[i], total[i]);
        taken[i] = wins ? tap : taken[i];
        total[i] = wins ? value[i] : total[i];
      }
    } else if (averages()) {
      for (int i = 0; i < V; ++i) total[i] += value[i];
    } else {
      for (int i = 0; i < V; ++i) total[i] += taken[i] == tap ? value[i] : A{0};
    }
  }

  WindowOp op_;
  bool backward_;
  AxisOf<Index> y_, x_;
  const T* in_;
  T* out_;
  std::int32_t* chosen_;
  Index height_, width_;  // of the tensor that is written
  Index in_width_, in_plane_;
  bool channels_last_, is_aligned_;
  Index channels_, outer_packs_, inner_packs_;
};

}  // namespace norma::backend
