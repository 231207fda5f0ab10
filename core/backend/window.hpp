// Windows that slide over the planes of an image: the copies of a convolution, and pooling. One routine serves both
// back ends. A CPU thread does a whole plane, and the threads of a GPU share one as workers.
#pragma once

#include <algorithm>

#include "core/backend/reduce.hpp"

namespace norma::backend {

/// Tap t of window w lies at w·stride + t·dilation - padding of the input. A job covers `count` windows from `first`
/// on.
struct WindowAxis {
  int64_t input, kernel, stride, padding, dilation;
  int64_t first, count;

  /// Where a tap of the job's first window lies.
  NORMA_INLINE int64_t origin(int64_t tap) const { return first * stride + tap * dilation - padding; }
};

enum class WindowOp { unfold, fold, max, max_grad, mean, mean_grad };

/// `image` is [samples, channels, y.input, x.input], and `windows` has the same floating-point dtype.
///   unfold      copies each tap into windows[channel, tap, sample, y, x], and leaves those in the padding as they are
///   max, mean   write windows[sample, channel, y, x], and max notes the tap that it took in `chosen`
///   the others  go the other way, and add to the image
struct Windows {
  WindowOp op;
  int64_t samples, channels;
  WindowAxis y, x;
  Array image, windows;
  std::int32_t* chosen = nullptr;

  NORMA_INLINE int64_t planes() const { return samples * channels; }
  NORMA_INLINE int64_t taps() const { return y.kernel * x.kernel; }
  NORMA_INLINE int64_t positions() const { return y.count * x.count; }
};

/// Some windows along an axis.
struct Reach {
  int64_t begin, end;
};

/// A CPU's worker. own() are the windows that it pools, and reach() those of its windows that have a tap in the input.
struct AllWindows {
  NORMA_INLINE static Reach own(const WindowAxis& axis) { return {0, axis.count}; }

  NORMA_INLINE static Reach reach(const WindowAxis& axis, int64_t tap) {
    const auto windows_below = [&](int64_t limit) {
      const int64_t distance = limit - axis.origin(tap);
      if (distance <= 0) return int64_t{0};
      return std::min(axis.count, axis.stride == 1 ? distance : ceil_div(distance, axis.stride));
    };
    return {windows_below(0), windows_below(axis.input)};
  }
};

/// A GPU's worker. It steps back as its tap moves on, so an element of the input belongs to the same worker whichever
/// tap reaches it. Workers then add to the image with no atomics, and in the order of the taps.
struct OneWindow {
  int64_t index;

  NORMA_INLINE Reach own(const WindowAxis& /*axis*/) const { return {index, index + 1}; }

  /// The usual cases take no division, which costs a GPU more than all the rest.
  NORMA_INLINE Reach reach(const WindowAxis& axis, int64_t tap) const {
    int64_t back = tap * axis.dilation;
    if (axis.stride > 1) back = back < axis.stride ? 0 : back / axis.stride;
    if (back >= axis.count) back %= axis.count;
    const int64_t window = index - back + (index < back ? axis.count : 0);
    const int64_t at = axis.origin(tap) + window * axis.stride;
    return {window, at >= 0 && at < axis.input ? window + 1 : window};
  }
};

template <class T, class Worker = AllWindows>
class WindowPlane {
  using A = Wide<T>;

 public:
  /// Planes are counted channel by channel, as unfold lays them out.
  NORMA_INLINE WindowPlane(const Windows& job, int64_t index, Worker y = {}, Worker x = {})
      : job_(job), y_(y), x_(x), channel_(index / job.samples), sample_(index % job.samples) {}

  NORMA_INLINE void run() const {
    T* image = job_.image.as<T>() + plane() * job_.y.input * job_.x.input;
    const auto add = [](T& total, A value) { total = convert<T>(convert<A>(total) + value); };
    if (job_.op == WindowOp::unfold) {
      return each_tap([&](int64_t tap, int64_t window, int64_t at) { column(tap)[window] = image[at]; });
    }
    if (job_.op == WindowOp::fold) {
      return each_tap(
          [&](int64_t tap, int64_t window, int64_t at) { add(image[at], convert<A>(column(tap)[window])); });
    }
    T* pooled = job_.windows.as<T>() + plane() * job_.positions();
    if (job_.op == WindowOp::mean) {
      return each_window<SumOf<A>>(
          image, [&](int64_t window, SumOf<A> sum) { pooled[window] = convert<T>(sum.total / A(job_.taps())); });
    }
    if (job_.op == WindowOp::mean_grad) {
      const auto taps = A(job_.taps());
      return each_tap([&](int64_t, int64_t window, int64_t at) { add(image[at], convert<A>(pooled[window]) / taps); });
    }
    std::int32_t* chosen = job_.chosen + plane() * job_.positions();
    if (job_.op == WindowOp::max) {
      return each_window<ArgmaxOf<A>>(image, [&](int64_t window, ArgmaxOf<A> largest) {
        pooled[window] = convert<T>(largest.best);
        chosen[window] = static_cast<std::int32_t>(largest.where);
      });
    }
    each_tap([&](int64_t tap, int64_t window, int64_t at) {
      const A dy = convert<A>(pooled[window]);
      add(image[at], chosen[window] == static_cast<std::int32_t>(tap) ? dy : A{0});
    });
  }

 private:
  NORMA_INLINE int64_t plane() const { return sample_ * job_.channels + channel_; }
  NORMA_INLINE T* column(int64_t tap) const {
    return job_.windows.as<T>() + ((channel_ * job_.taps() + tap) * job_.samples + sample_) * job_.positions();
  }

  /// Calls visit(tap, window, element of the plane), tap after tap.
  template <class Visit>
  NORMA_INLINE void each_tap(Visit visit) const {
    for (int64_t ky = 0; ky < job_.y.kernel; ++ky) {
      const Reach down = y_.reach(job_.y, ky);
      for (int64_t kx = 0; kx < job_.x.kernel; ++kx) {
        const Reach across = x_.reach(job_.x, kx);
        const auto visit_at = [&](int64_t y, int64_t x, int64_t stride) {
          const int64_t row = (job_.y.origin(ky) + y * job_.y.stride) * job_.x.input + job_.x.origin(kx);
          visit(ky * job_.x.kernel + kx, y * job_.x.count + x, row + x * stride);
        };
        if constexpr (std::is_same_v<Worker, OneWindow>) {
          if (down.begin < down.end && across.begin < across.end) visit_at(down.begin, across.begin, job_.x.stride);
        } else {
          for (int64_t y = down.begin; y < down.end; ++y) {
            const auto along = [&](int64_t stride) {
              NORMA_SIMD()
              for (int64_t x = across.begin; x < across.end; ++x) visit_at(y, x, stride);
            };
            // A constant stride lets the compiler use vectors.
            job_.x.stride == 1 ? along(1) : (job_.x.stride == 2 ? along(2) : along(job_.x.stride));
          }
        }
      }
    }
  }

  /// Calls finish(window, the accumulator of its taps). Pooling has no dilation, and no window that is all padding.
  template <class Accumulator, class Finish>
  NORMA_INLINE void each_window(const T* image, Finish finish) const {
    const Reach down = y_.own(job_.y), across = x_.own(job_.x);
    for (int64_t y = down.begin; y < down.end; ++y) {
      const int64_t top = job_.y.origin(0) + y * job_.y.stride;
      for (int64_t x = across.begin; x < across.end; ++x) {
        const int64_t left = job_.x.origin(0) + x * job_.x.stride;
        const int64_t first_y = top < 0 ? -top : 0, first_x = left < 0 ? -left : 0;
        Accumulator total;
        if constexpr (std::is_same_v<Accumulator, ArgmaxOf<A>>) total.where = first_y * job_.x.kernel + first_x;
        for (int64_t ky = first_y; ky < std::min(job_.y.kernel, job_.y.input - top); ++ky) {
          for (int64_t kx = first_x; kx < std::min(job_.x.kernel, job_.x.input - left); ++kx) {
            total.add(convert<A>(image[(top + ky) * job_.x.input + left + kx]), ky * job_.x.kernel + kx);
          }
        }
        finish(y * job_.x.count + x, total);
      }
    }
  }

  const Windows& job_;
  Worker y_, x_;
  int64_t channel_, sample_;
};

/// The share of a job that a GPU gives to one thread: one worker for each window of each plane.
template <class T>
NORMA_INLINE void slide_as_worker(const Windows& job, int64_t thread) {
  const int64_t window = thread % job.positions();
  WindowPlane<T, OneWindow>(job, thread / job.positions(), {window / job.x.count}, {window % job.x.count}).run();
}

}  // namespace norma::backend
