// Pooling and its gradients, in either layout. Each element is written once, from the elements that it depends on, so
// nothing is cleared first and nothing is atomic.
#include "core/backend/reduce.hpp"
#include "core/backend/window.hpp"
#include "cuda/primitives/fast_divisor.hpp"
#include "cuda/primitives/launch.cuh"
#include "cuda/primitives/pack.cuh"

namespace norma::gpu {
namespace {

/// A thread writes a pack: one position of V neighbouring channels, its lanes, which share all the work on indices.
/// Channels last, whole and aligned packs move as vectors. In a row-major tensor, the lanes lie a plane apart, and may
/// be of several samples.
template <class T, class Index>
class PoolingPacks {
  using A = Wide<T>;
  static constexpr int V = sizeof(T) == 2 ? 8 : 4;  // whole vectors, of the values and of the chosen taps

 public:
  explicit PoolingPacks(const Windows& job)
      : op_(job.op),
        backward_(job.writes_image()),
        y_{job.y.as<Index>(), Size(backward_ ? job.y.input : job.y.count), Size(job.y.stride)},
        x_{job.x.as<Index>(), Size(backward_ ? job.x.input : job.x.count), Size(job.x.stride)},
        in_((backward_ ? job.windows : job.image).as<T>()),
        out_((backward_ ? job.image : job.windows).as<T>()),
        chosen_(job.chosen),
        in_width_(backward_ ? x_.count : x_.input),
        in_plane_(in_width_ * (backward_ ? y_.count : y_.input)),
        channels_last_(job.channels_last && job.channels > 1),
        channels_(Index(channels_last_ ? job.channels : job.planes())),
        inner_packs_(channels_last_ ? ceil_div<Index>(channels_, V) : 1),
        outer_packs_(channels_last_ ? Index(job.samples) : ceil_div<Index>(channels_, V)) {
    has_vectors_ = channels_last_ && channels_ % V == 0 && are_aligned(kPackBytes, in_, out_, chosen_);
  }

  /// Those of the tensor that is written, counted in the order of memory.
  NORMA_INLINE Index packs() const { return outer_packs_ * y_.written.size * x_.written.size * inner_packs_.size; }

  NORMA_DEVICE void write(Index pack) const {
    const Index position = inner_packs_.divide(pack), row = x_.written.divide(position), outer = y_.written.divide(row);
    const Span down = span_of(y_, row - outer * y_.written.size),
               across = span_of(x_, position - row * x_.written.size);
    const Index channel = (channels_last_ ? pack - position * inner_packs_.size : outer) * V;
    const auto place_of = [&](Index plane, Index at) {
      const int lanes = min(channels_ - channel, Index{V});
      return channels_last_ ? Place{(outer * plane + at) * channels_ + channel, 1, lanes}
                            : Place{channel * plane + at, plane, lanes};
    };
    const Place target = place_of(y_.written.size * x_.written.size, down.at * x_.written.size + across.at);

    auto total = make_pack<V>([&](int) { return op_ == WindowOp::max ? MaxOf<A>{}.best : 0; });
    auto taken = make_pack<V>([&](int) { return int(down.tap * x_.kernel + across.tap); });
    if (op_ == WindowOp::take) taken = load<int>(chosen_, target);
#pragma unroll 1
    for (Index y = down.begin, ky = down.tap; y < down.end; ++y, ky += down.tap_step) {
#pragma unroll 1
      for (Index x = across.begin, kx = across.tap; x < across.end; ++x, kx += across.tap_step) {
        const Place source = place_of(in_plane_, y * in_width_ + x);
        if (op_ == WindowOp::max_grad) taken = load<int>(chosen_, source);
        add(total, taken, load<A>(in_, source), int(ky * x_.kernel + kx));
      }
    }
    if (averages()) each_element<V>([&](int e) { total[e] /= A(y_.kernel * x_.kernel); });
    store(out_, target, total);
    if (op_ == WindowOp::max) store(chosen_, target, taken);
  }

 private:
  struct Size {
    explicit Size(int64_t count) : size(Index(count)), fast(count) {}
    NORMA_DEVICE Index divide(Index n) const { return sizeof(Index) == 4 ? fast.quotient_of(n) : n / size; }
    Index size;
    FastDivisor fast;
  };
  struct Axis : AxisOf<Index> {
    Size written, step;
  };
  /// Along one axis, the element `at` is written from those in [begin, end), of which the first is tied to it by `tap`.
  struct Span {
    Index at, begin, end, tap, tap_step;
  };
  /// Where a pack's lanes lie.
  struct Place {
    Index first, step;
    int lanes;
  };

  /// Pooling has no dilation, and no window that is all padding.
  NORMA_DEVICE Span span_of(const Axis& axis, Index at) const {
    if (!backward_) {
      const Index origin = at * axis.stride - axis.padding, begin = max(origin, Index{0});
      return {at, begin, min(origin + axis.kernel, axis.input), begin - origin, 1};
    }
    const Index padded = at + axis.padding,
                begin = padded < axis.kernel ? 0 : axis.step.divide(padded - axis.kernel) + 1;
    return {at, begin, min(axis.step.divide(padded) + 1, axis.count), padded - begin * axis.stride, -axis.stride};
  }

  /// The lanes past the last channel repeat it, and are not stored.
  template <class Lane, class E>
  NORMA_DEVICE Pack<Lane, V> load(const E* tensor, const Place& place) const {
    if (has_vectors_) return load_pack<Lane, E, V>(tensor + place.first);
    return make_pack<V>(
        [&](int e) { return convert<Lane>(tensor[place.first + min(e, place.lanes - 1) * place.step]); });
  }

  template <class E, class Lane>
  NORMA_DEVICE void store(E* tensor, const Place& place, const Pack<Lane, V>& lanes) const {
    if (has_vectors_) return store_pack(tensor + place.first, lanes);
    each_element<V>([&](int e) {
      if (e < place.lanes) tensor[place.first + e * place.step] = convert<E>(lanes[e]);
    });
  }

  NORMA_DEVICE bool averages() const { return op_ == WindowOp::mean || op_ == WindowOp::mean_grad; }

  NORMA_DEVICE void add(Pack<A, V>& total, Pack<int, V>& taken, const Pack<A, V>& value, int tap) const {
    if (op_ == WindowOp::max) {
      each_element<V>([&](int e) {
        if (exceeds(value[e], total[e])) total[e] = value[e], taken[e] = tap;
      });
    } else {
      each_element<V>([&](int e) { total[e] += averages() || taken[e] == tap ? value[e] : A{0}; });
    }
  }

  WindowOp op_;
  bool backward_;
  Axis y_, x_;
  const T* in_;
  T* out_;
  int* chosen_;
  Index in_width_, in_plane_;
  bool channels_last_, has_vectors_;
  Index channels_;
  Size inner_packs_;
  Index outer_packs_;
};

template <class Packs>
__global__ void pooling_kernel(const __grid_constant__ Packs pooling) {
  wait_for_earlier_kernels();
  for (int64_t pack = global_thread(); pack < pooling.packs(); pack += global_threads()) pooling.write(pack);
}

}  // namespace

void pool(Queue& queue, const Windows& job) {
  const auto run = [&]<class Packs>(const Packs& packs) {
    launch(queue, pooling_kernel<Packs>, grid_for(packs.packs()), packs);
  };
  with_float_type(job.image.dtype, [&]<class T>(T /*type*/) {
    job.is_small() ? run(PoolingPacks<T, int>(job)) : run(PoolingPacks<T, int64_t>(job));
  });
}

}  // namespace norma::gpu
