#include "core/cpu/norm/support.hpp"

#include <algorithm>
#include <array>

#include "core/backend/modulation.hpp"
#include "core/cpu/kernels.hpp"

namespace norma::cpu {
namespace {

template <class A>
const A* wide_values(Array source, double added, int64_t count, int64_t repeat, Scratch<A>& copy) {
  if (source && source.dtype == dtype_of<A>() && added == 0 && repeat == 1) return source.as<A>();
  copy = Scratch<A>(count * repeat);
  if (repeat == 1) {
    Map job = copy_rows(source, 0, 1, count, {copy.data(), dtype_of<A>()});
    job.op = MapOp::add, job.compute = dtype_of<A>(), job.in[1].value = added;
    cpu_backend().map(job);
  }
  for (int64_t i = 0; i < count && repeat > 1; ++i)
    std::fill_n(copy.data() + i * repeat, repeat, (source ? source.load_float<A>(i) : 0) + static_cast<A>(added));
  return copy.data();
}

}  // namespace

bool bypasses_cache(const Norm& norm) { return norm.rows() * norm.width() * size_of(norm.x_dtype) >= 16 << 20; }

template <class A>
WideParameters<A>::WideParameters(const Norm& norm, int64_t count, int64_t repeat)
    : weight_(wide_values(norm.weight, norm.weight ? norm.weight_offset : 1, count, repeat, weight_copy_)) {
  if (norm.centred) bias_ = wide_values(norm.bias, 0, count, repeat, bias_copy_);
  if (!norm.is_modulated()) return;
  pitch_ = norm.all_channels();
  const int64_t total = norm.samples * pitch_;
  modulated_ = Scratch<A>(2 * total);
  for (int64_t i = 0; i < total; ++i) {
    const A scale = norm.sample_scale ? norm.sample_scale.load_float<A>(i) : 0;
    const A shift = norm.sample_shift ? norm.sample_shift.load_float<A>(i) : 0;
    modulated_.data()[i] = modulated_weight(weight_[i % pitch_], scale);
    modulated_.data()[total + i] = modulated_bias(bias_[i % pitch_], scale, shift);
  }
  weight_ = modulated_.data();
  bias_ = weight_ + total;
}

template <class A>
WideParameters<A>::~WideParameters() = default;

template <class A>
PartialGradient<A>::PartialGradient(Array gradient, int64_t rows, int64_t count, int64_t run, bool needed)
    : gradient_(gradient), rows_(rows), count_(count), run_(run), values_(gradient.as<A>()) {
  // A single term is the gradient itself.
  if (gradient ? rows * run == 1 && gradient.dtype == dtype_of<A>() : !needed) return;
  scratch_ = Scratch<A>(rows * count * run);
  values_ = scratch_.data();
}

template <class A>
PartialGradient<A>::~PartialGradient() = default;

template <class A>
void PartialGradient<A>::finish() const {
  if (!gradient_ || values_ == gradient_.data) return;
  constexpr int64_t kBlock = 256;
  parallel_for(ceil_div(count_, kBlock), rows_ * count_ * run_ * 4, [&](int64_t first, int64_t last) {
    for (int64_t start = first * kBlock; start < std::min(count_, last * kBlock); start += kBlock) {
      const int64_t size = std::min(kBlock, count_ - start);
      std::array<double, kBlock> totals = {};
      for (int64_t row = 0; row < rows_; ++row) {
        const A* values = values_ + (row * count_ + start) * run_;
        for (int64_t k = 0; k < run_; ++k) {
          for (int64_t c = 0; c < size; ++c) totals[c] += values[c * run_ + k];
        }
      }
      with_float_type(gradient_.dtype, [&]<class T>(T /*type*/) {
        for (int64_t c = 0; c < size; ++c) gradient_.as<T>()[start + c] = convert<T>(totals[c]);
      });
    }
  });
}

template class WideParameters<float>;
template class WideParameters<double>;
template class PartialGradient<float>;
template class PartialGradient<double>;

}  // namespace norma::cpu
