// Element-wise operations. The formulas are the shared scalar ones; compiled once for each
// of Highway's targets, their loops become that target's vectors.
#include <hwy/contrib/math/math-inl.h>

#include <algorithm>
#include <array>
#include <cfloat>
#include <cmath>

#include "core/cpu/convert.hpp"
#include "core/cpu/kernels.hpp"

HWY_BEFORE_NAMESPACE();
namespace norma::cpu::HWY_NAMESPACE {
namespace {

// Elements that are converted at a time: few enough that fetching the later ones goes on during the arithmetic.
constexpr int64_t kRun = 256;

/// A function of f32: by Highway's vectors of V where `within` holds, and by the C library elsewhere.
template <class V, class Function, class Within, class Scalar>
HWY_INLINE void evaluate_with(Function function, Within within, Scalar scalar, const float* x, int64_t count,
                              float* out) {
  const hn::ScalableTag<V> d;
  const auto lanes = static_cast<int64_t>(hn::Lanes(d));
  alignas(64) std::array<V, kRun> inside;
  int outside = 0;
  for (int64_t i = 0; i < count; ++i) {
    inside[i] = within(x[i]) ? x[i] : 1;
    outside += within(x[i]) ? 0 : 1;
  }
  std::fill(inside.data() + count, inside.data() + round_up(count, lanes), 1);
  for (int64_t i = 0; i < count; i += lanes) hn::Store(function(d, hn::Load(d, &inside[i])), d, &inside[i]);
  for (int64_t i = 0; outside > 0 && i < count; ++i) inside[i] = within(x[i]) ? inside[i] : scalar(x[i]);
  for (int64_t i = 0; i < count; ++i) out[i] = static_cast<float>(inside[i]);
}

/// The functions whose shared formulas call the C library, which keeps their loops from becoming vectors.
template <MapOp Op>
void evaluate_library_run(const float* x, float exponent, int64_t count, float* out) {
  const auto scalar = [=](float value) { return evaluate<Op>(value, exponent, 0.0F); };
  const auto positive = [](float value) { return (value >= FLT_MIN) & (value <= FLT_MAX); };
  if constexpr (Op == MapOp::log) {
    evaluate_with<float>([](auto d, auto v) HWY_ATTR { return hn::Log(d, v); }, positive, scalar, x, count, out);
  } else if constexpr (Op == MapOp::pow) {
    // In f64, since the exponent magnifies the logarithm's error.
    const auto power = [=](auto d, auto v) HWY_ATTR {
      return hn::Exp(d, hn::Clamp(hn::Mul(hn::Log(d, v), hn::Set(d, exponent)), hn::Set(d, -200), hn::Set(d, 200)));
    };
    evaluate_with<double>(
        power, [=](float value) { return positive(value) & std::isfinite(exponent); }, scalar, x, count, out);
  } else {
    evaluate_with<float>([](auto d, auto v) HWY_ATTR { return Op == MapOp::sin ? hn::Sin(d, v) : hn::Cos(d, v); },
                         [](float value) { return std::abs(value) <= 39000; }, scalar, x, count, out);
  }
}

/// An exponent is one number for the whole run.
template <MapOp Op, class A>
HWY_NOINLINE void evaluate_run(const A* a, const A* b, const A* c, int64_t count, A* out) {
  constexpr bool kSingle = std::is_same_v<A, float>;
  const auto each = [&](auto value) HWY_ATTR {
#pragma omp simd
    for (int64_t i = 0; i < count; ++i) out[i] = value(i);
  };
  if (Op == MapOp::pow && b[0] == 2) return each([&](int64_t i) HWY_ATTR { return evaluate<Op>(a[i], A{2}, A{0}); });
  if (Op == MapOp::pow_grad && (c[0] == 2 || c[0] == 0)) {
    return each([&, zero = c[0] == 0](int64_t i) HWY_ATTR { return zero ? A{0} : evaluate<Op>(a[i], b[i], A{2}); });
  }
  if constexpr (kSingle && (Op == MapOp::log || Op == MapOp::pow || Op == MapOp::sin || Op == MapOp::cos)) {
    evaluate_library_run<Op>(a, b[0], count, out);
  } else if constexpr (kSingle && (Op == MapOp::pow_grad || Op == MapOp::sin_grad || Op == MapOp::cos_grad)) {
    constexpr MapOp kSlope = Op == MapOp::pow_grad ? MapOp::pow : (Op == MapOp::sin_grad ? MapOp::cos : MapOp::sin);
    const float factor = Op == MapOp::pow_grad ? c[0] : (Op == MapOp::sin_grad ? 1.0F : -1.0F);
    std::array<float, kRun> slope;
    evaluate_library_run<kSlope>(b, c[0] - 1, count, slope.data());
    each([&](int64_t i) HWY_ATTR { return a[i] * factor * slope[i]; });
  } else {
    each([&](int64_t i) HWY_ATTR { return evaluate<Op>(a[i], b[i], c[i]); });
  }
}

/// The first element of an operand in the `row`-th run of the innermost axis.
Array row_start(const Map& job, const Operand& operand, int64_t row) {
  int64_t offset = 0;
  for (int axis = 1; axis < job.rank; row /= job.sizes[axis++]) offset += row % job.sizes[axis] * operand.strides[axis];
  return operand.array + offset;
}

/// An operand along one row, as runs of A.
template <class A>
class Cursor {
 public:
  explicit Cursor(const Operand& operand, int64_t length) : operand_(operand), stride_(operand.strides[0]) {
    if (!operand.array) {
      std::fill_n(buffer_.begin(), std::min(kRun, length), convert<A>(operand.value));
      return;
    }
    with_type(operand.array.dtype, [&]<class T>(T /*type*/) {
      step_ = stride_ * int64_t{sizeof(T)};
      if (std::is_same_v<T, A> && stride_ == 1) return;
      load_ = load_run<T>;
      store_ = store_run<T>;
    });
  }

  HWY_INLINE void seek(const Map& job, int64_t row, int64_t column) {
    if (!operand_.array) return;
    at_ = (row_start(job, operand_, row) + column * stride_).template as<char>();
    if (stride_ == 0) load_(at_, 0, std::min(kRun, job.sizes[0]), buffer_.data());
  }
  /// Where the next `count` values are, or are to be computed.
  HWY_INLINE A* place() { return step_ != 0 && load_ == nullptr ? reinterpret_cast<A*>(at_) : buffer_.data(); }
  HWY_INLINE const A* read(int64_t count) {
    if (step_ != 0 && load_ != nullptr) load_(at_, stride_, count, buffer_.data());
    return place();
  }
  HWY_INLINE void write(const A* values, int64_t count) {
    if (store_ != nullptr) return store_(values, count, at_, stride_);
    if (values != place()) std::copy_n(values, count, place());
  }
  HWY_INLINE void advance(int64_t count) {
    // Past a row's end, this fetches the next row if the rows follow one another.
    if (stride_ == 1) prefetch(at_, kAheadBytes, count * step_);
    at_ += count * step_;
  }

 private:
  template <class T>
  static void load_run(const void* from, int64_t stride, int64_t count, A* to) {
    const T* values = static_cast<const T*>(from);
    if (stride == 1) return convert_run(values, count, to);
    if (stride == 0) return void(std::fill_n(to, count, convert<A>(*values)));
    for (int64_t i = 0; i < count; ++i) to[i] = convert<A>(values[i * stride]);
  }
  template <class T>
  static void store_run(const A* from, int64_t count, void* to, int64_t stride) {
    if (stride == 1) return convert_run(from, count, static_cast<T*>(to));
    for (int64_t i = 0; i < count; ++i) static_cast<T*>(to)[i * stride] = convert<T>(from[i]);
  }

  alignas(64) std::array<A, kRun> buffer_;
  const Operand& operand_;
  int64_t stride_, step_ = 0;  // in elements, and in bytes
  char* at_ = nullptr;
  void (*load_)(const void*, int64_t, int64_t, A*) = nullptr;  // null if the memory holds what is needed
  void (*store_)(const A*, int64_t, void*, int64_t) = nullptr;
};

template <class A>
void map_range(const Map& job, int64_t first, int64_t last) {
  const int64_t width = job.sizes[0];
  Cursor<A> a(job.in[0], width), b(job.in[1], width), c(job.in[2], width), out(job.out, width);
  void (*run)(const A*, const A*, const A*, int64_t, A*) = nullptr;
  with_op<A>(job.op, [&](auto op) { run = evaluate_run<op(), A>; });
  for (int64_t row = first / width; row * width < last; ++row) {
    const int64_t begin = std::max<int64_t>(first - row * width, 0), end = std::min(width, last - row * width);
    for (Cursor<A>* cursor : {&a, &b, &c, &out}) cursor->seek(job, row, begin);
    for (int64_t column = begin; column < end; column += kRun) {
      const int64_t count = std::min(kRun, end - column);
      const A* result = a.read(count);
      if (job.op != MapOp::copy) {
        run(result, b.read(count), c.read(count), count, out.place());
        result = out.place();
      }
      out.write(result, count);
      a.advance(count), b.advance(count), c.advance(count), out.advance(count);
    }
  }
}

/// A copy whose input is contiguous along axis 1 and whose result along axis 0, in tiles that stay in the L1 cache.
template <class A>
void copy_transposed(const Map& job) {
  constexpr int64_t kSide = 64, kPitch = kSide + kCacheLine / sizeof(A);
  const int64_t down = ceil_div(job.sizes[0], kSide), across = ceil_div(job.sizes[1], kSide);
  const int64_t tiles = job.count / (job.sizes[0] * job.sizes[1]) * across * down;
  parallel_for(tiles, job.count * 8, [&](int64_t first, int64_t last) HWY_ATTR {
    alignas(64) std::array<A, kSide * kPitch> tile;
    alignas(64) std::array<A, kSide> line;
    const Operand& in = job.in[0];
    for (int64_t index = first; index < last; ++index) {
      const int64_t top = index % down * kSide, left = index / down % across * kSide;
      const int64_t rows = std::min(kSide, job.sizes[0] - top), columns = std::min(kSide, job.sizes[1] - left);
      const int64_t run = index / down / across * job.sizes[1] + left;
      const Array from = row_start(job, in, run) + top * in.strides[0], to = row_start(job, job.out, run) + top;
      for (int64_t row = 0; row < rows; ++row) {
        const Array source = from + row * in.strides[0];
        prefetch(source.data, kSide / 4 * in.strides[0] * size_of(from.dtype), columns * size_of(from.dtype));
        with_float_type(from.dtype, [&]<class T>(T /*type*/)
                                        HWY_ATTR { convert_run(source.as<T>(), columns, &tile[row * kPitch]); });
      }
      for (int64_t column = 0; column < columns; ++column) {
        const Array target = to + column * job.out.strides[1];
        prefetch(target.data, kSide * size_of(to.dtype), rows * size_of(to.dtype));
        for (int64_t row = 0; row < rows; ++row) line[row] = tile[row * kPitch + column];
        narrow(line.data(), rows, target);
      }
    }
  });
}

/// The copy with its axes in the order that copy_transposed takes, if it transposes and its input's runs fill a line.
std::optional<Map> as_transposed(Map job) {
  if (!job.in[0].array || !is_floating(job.compute)) return {};
  int position = 0;
  for (const Operand* side : {&job.out, job.in.data()}) {
    const auto axis = std::find(&side->strides[position], side->strides.data() + job.rank, 1) - side->strides.data();
    if (axis >= job.rank || !is_floating(side->array.dtype)) return {};
    for (auto* of_axes : {&job.sizes, &job.out.strides, &job.in[0].strides})
      std::swap((*of_axes)[position], (*of_axes)[axis]);
    ++position;
  }
  return job.sizes[1] >= 16 ? std::optional(job) : std::nullopt;
}

}  // namespace

void map(const Map& job) {
  if (const auto transposed = job.op == MapOp::copy && job.rank > 1 ? as_transposed(job) : std::nullopt) {
    return job.compute == DType::f64 ? copy_transposed<double>(*transposed) : copy_transposed<float>(*transposed);
  }
  const int64_t cost = traits_of(job.op).is_cheap ? 8 : 24;
  with_wide_type(job.compute, [&]<class A>(A /*type*/) {
    parallel_for(job.count, job.count * cost, [&](int64_t first, int64_t last) { map_range<A>(job, first, last); });
  });
}

}  // namespace norma::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();
