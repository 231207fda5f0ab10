#include <norma/nn/sequential.hpp>
#include <string>

#include "core/base/fail.hpp"

namespace norma::nn {

void Sequential::visit(Visitor& visitor) {
  for (std::size_t i = 0; i < size(); ++i) visitor.module(std::to_string(i), *children_[i].module);
}

Module& Sequential::operator[](std::size_t index) {
  if (index >= size()) fail("Sequential: got index {}, but needs one below its size of {}", index, size());
  return *children_[index].module;
}

Tensor Sequential::operator()(const Tensor& x) const {
  Tensor result = x;
  for (const Child& child : children_) result = child.call(*child.module, result);
  return result;
}

}  // namespace norma::nn
