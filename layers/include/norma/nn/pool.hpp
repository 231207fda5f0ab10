#pragma once

#include <norma/conv.hpp>
#include <norma/export.hpp>
#include <norma/nn/module.hpp>

namespace norma::nn {

template <class Size, Tensor (*Function)(const Tensor&, Size, const PoolOptions<Size>&)>
class NORMA_API Pool : public Module {
 public:
  explicit Pool(Size kernel, const PoolOptions<Size>& options = {}) : kernel_(kernel), options_(options) {}
  void visit(Visitor& /*visitor*/) override {}
  [[nodiscard]] Tensor operator()(const Tensor& x) const { return Function(x, kernel_, options_); }

 private:
  Size kernel_;
  PoolOptions<Size> options_;
};

using MaxPool1d = Pool<std::int64_t, max_pool1d>;
using MaxPool2d = Pool<Size2, max_pool2d>;
using AvgPool1d = Pool<std::int64_t, avg_pool1d>;
using AvgPool2d = Pool<Size2, avg_pool2d>;

}  // namespace norma::nn
