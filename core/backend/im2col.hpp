// The copies of a convolution that is made of matrix products. One routine serves both back ends. A CPU thread does a
// whole plane, and the threads of a GPU share one as workers.
#pragma once

#include "core/backend/window.hpp"

namespace norma::backend {

/// Some windows along an axis.
template <class Index>
struct Reach {
  Index begin, end;
};

/// A CPU's worker. reach() gives those of its windows that have a tap in the input.
struct AllWindows {
  using Index = int64_t;

  NORMA_INLINE static Reach<Index> reach(const WindowAxis& axis, Index tap) {
    const auto windows_below = [&](Index limit) {
      const Index distance = limit - axis.origin(tap);
      if (distance <= 0) return Index{0};
      if (distance > (axis.count - 1) * axis.stride) return axis.count;
      return axis.stride == 1 ? distance : ceil_div(distance, axis.stride);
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
    T* matrix = job_.windows.as<T>() + sample_ * positions;
    const auto column = [&](Index tap, Index window) -> T& {
      return matrix[(channel_ * taps + tap) * columns + window];
    };
    if (job_.op == WindowOp::im2col) {
      return each_tap([&](Index tap, Index window, Index at) { column(tap, window) = image[at]; });
    }
    each_tap([&](Index tap, Index window, Index at) {
      image[at] = convert<T>(convert<A>(image[at]) + convert<A>(column(tap, window)));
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
