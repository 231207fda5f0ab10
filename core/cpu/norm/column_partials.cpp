#include "core/cpu/norm/column_partials.hpp"

#include "core/backend/modulation.hpp"

namespace norma::cpu {

template <class A>
ColumnPartials<A>::ColumnPartials(const NormBackward& job, const ColumnLayout& layout)
    : job_(job),
      parts_(job.weight_per_group ? layout.cuts().tiles : layout.bands()),
      count_(layout.parameters()),
      weighted_(job.is_modulated() ? Array() : job.dweight, job.samples * parts_, count_, 1, true),
      plain_(job.is_modulated() ? Array() : job.dbias, job.samples * parts_, count_, 1, job.centred) {}

template <class A>
GradSums<double> ColumnPartials<A>::of_group(int64_t sample, int64_t group, const A* weight) const {
  const int64_t width = count_ / job_.groups;
  GradSums<double> sums{0, 0};
  for (int64_t part = 0; part < parts_; ++part) {
    const A *weighted = weighted_.at(first_of(sample, part)), *plain = plain_.at(first_of(sample, part));
    for (int64_t i = group * width; i < (group + 1) * width; ++i) {
      if (job_.centred) sums.g += plain[i] * weight[i];
      sums.g_x_hat += weighted[i] * weight[i];
    }
  }
  return sums;
}

template <class A>
void ColumnPartials<A>::finish() const {
  weighted_.finish();
  plain_.finish();
  if (!job_.is_modulated()) return;
  for (int64_t channel = 0; channel < count_; ++channel) {
    GradSums<double> total{0, 0};
    for (int64_t sample = 0; sample < job_.samples; ++sample) {
      GradSums<double> own{0, 0};
      for (int64_t part = 0; part < parts_; ++part) {
        const int64_t index = first_of(sample, part) + channel;
        own = add_fields(own, {*plain_.at(index), *weighted_.at(index)});
      }
      total = add_fields(total, split_modulated_grads(job_, sample, channel, convert_fields<A>(own)));
    }
    if (job_.dweight) job_.dweight.store_float(channel, total.g_x_hat);
    if (job_.dbias) job_.dbias.store_float(channel, total.g);
  }
}

template class ColumnPartials<float>;
template class ColumnPartials<double>;

}  // namespace norma::cpu
