// Pooling and its gradients on a CPU, in either layout.
#pragma once

#include "core/backend/im2col.hpp"
#include "core/backend/reduce.hpp"
#include "core/cpu/scratch.hpp"

namespace norma::cpu {

/// Sees the tensors as [outer, height, width, inner], where `inner` is the channels if they are last, and else 1. A
/// tile is a contiguous part of the tensor that is written. Its totals stay in the cache while the taps pass over them.
template <class T>
class PoolingTiles {
  using A = Wide<T>;
  using Op = WindowOp;
  using Axis = WindowAxis;

 public:
  explicit PoolingTiles(const Windows& job)
      : job_(job),
        backward_(job.writes_image()),
        inner_(job.channels_last ? job.channels : 1),
        height_(backward_ ? job.y.input : job.y.count),
        width_(backward_ ? job.x.input : job.x.count),
        tile_width_(even_share(width_, kTileElements / inner_)),
        tile_height_(even_share(height_, kTileElements / inner_ / width_)),
        tiles_across_(ceil_div(width_, tile_width_)),
        tiles_down_(ceil_div(height_, tile_height_)) {}

  int64_t tiles() const { return job_.planes() / inner_ * tiles_down_ * tiles_across_; }
  int64_t tile_size() const { return tile_height_ * tile_width_ * inner_; }

  /// `total` has room for two tiles.
  NORMA_INLINE void write(int64_t tile, A* total) const {
    const int64_t outer = tile / tiles_across_ / tiles_down_;
    const int64_t top = tile / tiles_across_ % tiles_down_ * tile_height_, left = tile % tiles_across_ * tile_width_;
    const int64_t rows = std::min(tile_height_, height_ - top), columns = std::min(tile_width_, width_ - left);
    const Axis y = part_of(job_.y, top, rows), x = part_of(job_.x, left, columns);
    const int64_t written = ((outer * height_ + top) * width_ + left) * inner_, count = rows * columns * inner_;
    const int64_t read = outer * inner_ * (backward_ ? y.count * x.count : y.input * x.input);
    const T* in = (backward_ ? job_.windows : job_.image).template as<T>() + read;
    T* out = (backward_ ? job_.image : job_.windows).template as<T>() + written;
    std::int32_t* chosen = job_.chosen == nullptr ? nullptr : job_.chosen + (backward_ ? read : written);

    if (job_.op == Op::max) return find_largest(y, x, in, out, chosen, total, total + count);

    std::fill_n(total, count, A{0});
    const auto add = [&](auto visit) { each_tap(y, x, visit, [](std::int32_t /*tap*/) {}); };
    if (job_.op == Op::mean) {
      add([=](std::int32_t, int64_t window, int64_t at) { total[window] += convert<A>(in[at]); });
    } else if (job_.op == Op::mean_grad) {
      add([=](std::int32_t, int64_t window, int64_t at) { total[at] += convert<A>(in[window]); });
    } else if (job_.op == Op::max_grad) {
      add([=](std::int32_t tap, int64_t window, int64_t at) {
        total[at] += value_if(chosen[window] == tap, in[window]);
      });
    } else {
      add([=](std::int32_t tap, int64_t window, int64_t at) {
        total[window] += value_if(chosen[window] == tap, in[at]);
      });
    }
    const A divisor = job_.op == Op::mean || job_.op == Op::mean_grad ? A(job_.taps()) : 1;
    NORMA_SIMD()
    for (int64_t i = 0; i < count; ++i) out[i] = convert<T>(total[i] / divisor);
  }

 private:
  static constexpr int64_t kTileElements = 2048;

  /// By a mask. In the scalar end of a loop, a branch on the chosen tap would often be mispredicted.
  NORMA_INLINE static A value_if(bool keep, T value) {
    using Bits = std::conditional_t<sizeof(A) == 8, std::int64_t, std::int32_t>;
    return std::bit_cast<A>(std::bit_cast<Bits>(convert<A>(value)) & -Bits{keep});
  }

  /// Each tap is first copied, so that it is compared in whole vectors, however short the rows are. Where it lies in
  /// the padding, an earlier tap's value stays, which cannot win again.
  NORMA_INLINE void find_largest(const Axis& y, const Axis& x, const T* in, T* out, std::int32_t* chosen, A* best,
                                 A* value) const {
    const int64_t count = y.count * x.count * inner_;
    std::fill_n(best, count, MaxOf<A>{}.best);
    std::fill_n(value, count, MaxOf<A>{}.best);
    std::fill_n(chosen, count, 0);
    // If no tap exceeds -inf, the first that is not padding is chosen.
    const auto first_tap = [](const Axis& axis, int64_t window) {
      return std::max<int64_t>(-axis.origin(0) - window * axis.stride, 0);
    };
    for (int64_t row = 0; row < y.count; ++row) {
      for (int64_t column = 0; column < x.count; ++column) {
        const int64_t tap = first_tap(y, row) * x.kernel + first_tap(x, column);
        if (tap == 0) break;
        std::fill_n(chosen + (row * x.count + column) * inner_, inner_, std::int32_t(tap));
      }
    }
    const auto copy = [=](std::int32_t, int64_t window, int64_t at) { value[window] = convert<A>(in[at]); };
    each_tap(y, x, copy, [=](std::int32_t tap) {
      NORMA_SIMD()
      for (int64_t i = 0; i < count; ++i) {
        const A next = value[i], largest = best[i];
        const std::int32_t taken = chosen[i];
        chosen[i] = exceeds(next, largest) ? tap : taken;
        best[i] = exceeds(next, largest) ? next : largest;
      }
    });
    NORMA_SIMD()
    for (int64_t i = 0; i < count; ++i) out[i] = convert<T>(best[i]);
  }

  /// The axis, with the side that is written cut down to `size` elements from `first` on.
  NORMA_INLINE Axis part_of(Axis axis, int64_t first, int64_t size) const {
    if (backward_) {
      axis.padding += first;
      axis.input = size;
    } else {
      axis.first = first;
      axis.count = size;
    }
    return axis;
  }

  /// Calls visit(tap, element of the windows, element of the image), tap after tap, and finish(tap) after each.
  template <class Visit, class Finish>
  NORMA_INLINE void each_tap(const Axis& y, const Axis& x, Visit visit, Finish finish) const {
    for (int64_t ky = 0; ky < y.kernel; ++ky) {
      const auto down = AllWindows::reach(y, ky);
      for (int64_t kx = 0; kx < x.kernel && down.begin < down.end; ++kx) {
        const auto across = AllWindows::reach(x, kx);
        const auto tap = std::int32_t(ky * x.kernel + kx);
        const auto image_row = [&](int64_t row) { return (y.origin(ky) + row * y.stride) * x.input + x.origin(kx); };
        if (inner_ == 1) {
          AllWindows::each(down, across, x.stride, [&](int64_t row, int64_t column, int64_t moved) {
            visit(tap, row * x.count + column, image_row(row) + moved);
          });
        } else {
          for (int64_t row = down.begin; row < down.end; ++row) {
            for (int64_t column = across.begin; column < across.end; ++column) {
              const int64_t window = (row * x.count + column) * inner_,
                            at = (image_row(row) + column * x.stride) * inner_;
              NORMA_SIMD()
              for (int64_t channel = 0; channel < inner_; ++channel) visit(tap, window + channel, at + channel);
            }
          }
        }
        finish(tap);
      }
    }
  }

  Windows job_;
  bool backward_;
  int64_t inner_;
  int64_t height_, width_;  // of the tensor that is written
  int64_t tile_width_, tile_height_, tiles_across_, tiles_down_;
};

}  // namespace norma::cpu
