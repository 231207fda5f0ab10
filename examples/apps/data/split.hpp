#pragma once

#include <span>

#include "examples/apps/data/dataset.hpp"
#include "examples/apps/data/text.hpp"

namespace example {

/// Which samples are for training, and which for the test.
struct Split {
  std::vector<std::size_t> order;  // of all samples: those for training come first
  std::size_t train_count = 0;

  std::span<const std::size_t> train() const { return std::span(order).first(train_count); }
};

/// A fifth of each class for the test, rounded, and at least one sample of a class that has two. The result depends on
/// the seed and on which samples share a class, and on nothing else.
Split split_by_class(const std::filesystem::path& source, const std::vector<int>& labels, std::uint64_t seed,
                     Dataset& dataset);

/// Sets the two parts. `x` has its samples in the split's order, and `labels` in their own.
void assign_parts(const Split& split, const norma::Tensor& x, const std::vector<int>& labels, Dataset& dataset);

void require_class_count(const std::filesystem::path& source, const std::vector<std::string>& names);
/// An empty tensor for samples, if it is within the limit.
norma::Tensor allocate_samples(const std::filesystem::path& source, const norma::Shape& shape, norma::DType dtype);

}  // namespace example
