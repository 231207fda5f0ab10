// Windows that slide over the planes of an image: the copies of a convolution, and pooling. One routine serves both
// back ends. A CPU thread does a whole plane, and the threads of a GPU share one as workers.
#pragma once

#include <algorithm>

#include "core/backend/reduce.hpp"

namespace norma::backend {

/// Tap t of window w lies at w·stride + t·dilation - padding of the input. A job covers `count` windows from `first`
/// on.
template <class Index>
struct AxisOf {
  Index input, kernel, stride, padding, dilation;
  Index first, count;

  /// Where a tap of the job's first window lies.
  NORMA_INLINE Index origin(Index tap) const { return first * stride + tap * dilation - padding; }

  template <class Other>
  NORMA_INLINE AxisOf<Other> as() const {
    return {Other(input), Other(kernel), Other(stride), Other(padding), Other(dilation), Other(first), Other(count)};
  }
};
using WindowAxis = AxisOf<int64_t>;

enum class WindowOp { im2col, col2im, max, max_grad, mean, mean_grad };

/// `image` is [samples, channels, y.input, x.input], and `windows` has the same floating-point dtype.
///   im2col      copies each tap into windows[channel, tap, sample, y, x], and leaves those in the padding as they are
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

  /// Whether every index fits an int, whose arithmetic is several times as fast on a GPU.
  bool is_small() const {
    const auto padded = [](const WindowAxis& axis) { return double(axis.input + 2 * axis.padding); };
    return double(planes()) * std::max(padded(y) * padded(x), double(positions()) * double(taps())) < 0x1p30;
  }
};

/// Some windows along an axis.
template <class Index>
struct Reach {
  Index begin, end;
};

/// A CPU's worker. own() are the windows that it pools, and reach() those of its windows that have a tap in the input.
struct AllWindows {
  using Index = int64_t;

  NORMA_INLINE static Reach<Index> own(const WindowAxis& axis) { return {0, axis.count}; }

  NORMA_INLINE static Reach<Index> reach(const WindowAxis& axis, Index tap) {
    const auto windows_below = [&](Index limit) {
      const Index distance = limit - axis.origin(tap);
      if (distance <= 0) return Index{0};
      return std::min(axis.count, axis.stride == 1 ? distance : ceil_div(distance, axis.stride));
    };
    return {windows_below(0), windows_below(axis.input)};
  }

  template <class Visit>
  NORMA_INLINE static void each(Reach<Index> down, Reach<Index> across, Index stride, Visit visit) {
    for (Index y = down.begin; y < down.end; ++y) {
      const auto along = [&](Index step) {
        NORMA_SIMD()
        for (Index x = across.begin; x < across.end; ++x) visit(y, x, x * step);
      };
      // A constant stride lets the compiler use vectors.
      stride == 1 ? along(1) : (stride == 2 ? along(2) : along(stride));
    }
  }
};

/// A GPU's worker. It steps back as its tap moves on, so an element of the input belongs to the same worker whichever
/// tap reaches it. Workers then add to the image with no atomics, and in the order of the taps.
template <class IndexType>
struct OneWindow {
  using Index = IndexType;
  Index index;

  NORMA_INLINE Reach<Index> own(const AxisOf<Index>& /*axis*/) const { return {index, index + 1}; }

  /// The usual cases take no division, which costs a GPU more than all the rest.
  NORMA_INLINE Reach<Index> reach(const AxisOf<Index>& axis, Index tap) const {
    Index back = tap * axis.dilation;
    if (axis.stride > 1) back = back < axis.stride ? 0 : back / axis.stride;
    if (back >= axis.count) back %= axis.count;
    const Index window = index - back + (index < back ? axis.count : 0);
    const Index at = axis.origin(tap) + window * axis.stride;
    return {window, at >= 0 && at < axis.input ? window + 1 : window};
  }

  template <class Visit>
  NORMA_INLINE static void each(Reach<Index> down, Reach<Index> across, Index stride, Visit visit) {
    if (down.begin < down.end && across.begin < across.end) visit(down.begin, across.begin, across.begin * stride);
  }
};

template <class T, class Worker = AllWindows>
class WindowPlane {
  using A = Wide<T>;
  using Index = typename Worker::Index;

 public:
  /// Planes are counted channel by channel, as im2col lays them out.
  NORMA_INLINE WindowPlane(const Windows& job, Index index, Worker down = {}, Worker across = {})
      : job_(job),
        y_(job.y.as<Index>()),
        x_(job.x.as<Index>()),
        down_(down),
        across_(across),
        channel_(index / Index(job.samples)),
        sample_(index % Index(job.samples)) {}

  NORMA_INLINE void run() const {
    const Index plane = sample_ * Index(job_.channels) + channel_, positions = y_.count * x_.count;
    const Index taps = y_.kernel * x_.kernel, columns = Index(job_.samples) * positions;
    T* image = job_.image.as<T>() + plane * y_.input * x_.input;
    const auto add = [](T& total, A value) { total = convert<T>(convert<A>(total) + value); };
    T* matrix = job_.windows.as<T>() + sample_ * positions;
    const auto column = [&](Index tap, Index window) -> T& {
      return matrix[(channel_ * taps + tap) * columns + window];
    };
    if (job_.op == WindowOp::im2col) {
      return each_tap([&](Index tap, Index window, Index at) { column(tap, window) = image[at]; });
    }
    if (job_.op == WindowOp::col2im) {
      return each_tap([&](Index tap, Index window, Index at) { add(image[at], convert<A>(column(tap, window))); });
    }
    T* pooled = job_.windows.as<T>() + plane * positions;
    if (job_.op == WindowOp::mean) {
      return each_window<SumOf<A>>(
          image, [&](Index window, SumOf<A> sum) { pooled[window] = convert<T>(sum.total / A(taps)); });
    }
    if (job_.op == WindowOp::mean_grad) {
      return each_tap([&](Index, Index window, Index at) { add(image[at], convert<A>(pooled[window]) / A(taps)); });
    }
    std::int32_t* chosen = job_.chosen + plane * positions;
    if (job_.op == WindowOp::max) {
      return each_window<ArgmaxOf<A>>(image, [&](Index window, ArgmaxOf<A> largest) {
        pooled[window] = convert<T>(largest.best);
        chosen[window] = static_cast<std::int32_t>(largest.where);
      });
    }
    each_tap([&](Index tap, Index window, Index at) {
      const A dy = convert<A>(pooled[window]);
      add(image[at], chosen[window] == static_cast<std::int32_t>(tap) ? dy : A{0});
    });
  }

 private:
  /// Calls visit(tap, window, element of the plane), tap after tap.
  template <class Visit>
  NORMA_INLINE void each_tap(Visit visit) const {
    for (Index ky = 0; ky < y_.kernel; ++ky) {
      const Reach<Index> down = down_.reach(y_, ky);
      for (Index kx = 0; kx < x_.kernel; ++kx) {
        Worker::each(down, across_.reach(x_, kx), x_.stride, [&](Index y, Index x, Index moved) {
          visit(ky * x_.kernel + kx, y * x_.count + x,
                (y_.origin(ky) + y * y_.stride) * x_.input + x_.origin(kx) + moved);
        });
      }
    }
  }

  /// Calls finish(window, the accumulator of its taps). Pooling has no dilation, and no window that is all padding.
  template <class Accumulator, class Finish>
  NORMA_INLINE void each_window(const T* image, Finish finish) const {
    const Reach<Index> down = down_.own(y_), across = across_.own(x_);
    for (Index y = down.begin; y < down.end; ++y) {
      const Index top = y_.origin(0) + y * y_.stride;
      for (Index x = across.begin; x < across.end; ++x) {
        const Index left = x_.origin(0) + x * x_.stride;
        const Index first_y = top < 0 ? -top : 0, first_x = left < 0 ? -left : 0;
        Accumulator total;
        if constexpr (std::is_same_v<Accumulator, ArgmaxOf<A>>) total.where = first_y * x_.kernel + first_x;
        for (Index ky = first_y; ky < std::min(y_.kernel, y_.input - top); ++ky) {
          for (Index kx = first_x; kx < std::min(x_.kernel, x_.input - left); ++kx) {
            total.add(convert<A>(image[(top + ky) * x_.input + left + kx]), ky * x_.kernel + kx);
          }
        }
        finish(y * x_.count + x, total);
      }
    }
  }

  const Windows& job_;
  AxisOf<Index> y_, x_;
  Worker down_, across_;
  Index channel_, sample_;
};

/// The share of a job that a GPU gives to one thread: one worker for each window of each plane.
template <class T, class Index>
NORMA_INLINE void window_op_as_worker(const Windows& job, Index thread) {
  const auto across = Index(job.x.count), positions = Index(job.y.count) * across;
  const Index window = thread % positions;
  WindowPlane<T, OneWindow<Index>>(job, thread / positions, {window / across}, {window % across}).run();
}

}  // namespace norma::backend
