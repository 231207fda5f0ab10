#include <algorithm>
#include <norma/create.hpp>
#include <norma/format.hpp>
#include <norma/ops.hpp>
#include <numeric>
#include <random>

#include "examples/apps/data/readers.hpp"

namespace example {

Split split_by_class(const std::filesystem::path& source, const std::vector<int>& labels, std::uint64_t seed,
                     Dataset& dataset) {
  std::vector<std::int64_t> quotas(dataset.class_names.size());
  for (const int label : labels) ++quotas[label];
  std::vector<std::string> singles;
  for (std::size_t label = 0; label < quotas.size(); ++label) {
    if (quotas[label] == 1) singles.push_back(quote(dataset.class_names[label]));
    quotas[label] = quotas[label] < 2 ? 0 : std::max<std::int64_t>(1, (quotas[label] + 2) / 5);
  }

  // The standard fixes the numbers of mt19937_64, but not those of std::shuffle or of the distributions.
  std::mt19937_64 random(seed);
  std::vector<std::size_t> shuffled(labels.size());
  std::iota(shuffled.begin(), shuffled.end(), 0);
  for (std::size_t left = shuffled.size(); left > 1; --left) std::swap(shuffled[left - 1], shuffled[random() % left]);

  Split split;
  std::vector<std::size_t> test;
  for (const std::size_t sample : shuffled) (quotas[labels[sample]]-- > 0 ? test : split.order).push_back(sample);
  if (test.empty()) refuse(source, "has one sample of each class, but needs two of some class to test the model");
  std::sort(split.order.begin(), split.order.end());
  split.train_count = split.order.size();
  split.order.insert(split.order.end(), test.begin(), test.end());

  dataset.notes.push_back(fmt::format("the data has no test part, so {} of its {} samples are held out for the test",
                                      test.size(), labels.size()));
  if (!singles.empty()) dataset.notes.push_back("classes with one sample are not tested: " + listed(singles));
  return split;
}

void assign_parts(const Split& split, const norma::Tensor& x, const std::vector<int>& labels, Dataset& dataset) {
  const norma::Tensor order = norma::from_vector(split.order, labels.size());
  const norma::Tensor all = index_select(norma::from_vector(labels, labels.size()), 0, order);
  const auto part = [&](std::int64_t begin, std::int64_t end) {
    return Samples{x.slice(0, begin, end), all.slice(0, begin, end)};
  };
  dataset.train = part(0, std::ssize(split.train()));
  dataset.test = part(std::ssize(split.train()), x.size(0));
}

void require_class_count(const std::filesystem::path& source, const std::vector<std::string>& names) {
  if (names.size() >= 2 && std::ssize(names) <= kMaxClasses) return;
  refuse(source, "has {}{}, but needs from 2 to {}", counted(std::ssize(names), "class"),
         names.size() == 1 ? ", " + quote(names[0]) : "", kMaxClasses);
}

norma::Tensor allocate_samples(const std::filesystem::path& source, const norma::Shape& shape, norma::DType dtype) {
  if (shape.numel() > kMaxSampleBytes / static_cast<std::int64_t>(size_of(dtype))) {
    refuse(source, "gives {} samples of shape {}, which is more than the limit of {} GiB", dtype, shape,
           kMaxSampleBytes >> 30);
  }
  return norma::empty(shape, {dtype});
}

}  // namespace example
