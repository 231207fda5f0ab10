// Pooling as layers.
#pragma once

#include <norma/conv.hpp>
#include <norma/export.hpp>
#include <norma/nn/module.hpp>

namespace norma::nn {

/// A pooling function as a layer. Use it through the four aliases below.
template <class Size, Tensor (*Function)(const Tensor&, Size, const PoolOptions<Size>&)>
class NORMA_API Pool : public Module {
 public:
  /// `kernel` is the size of a window. By default, the windows do not overlap.
  explicit Pool(Size kernel, const PoolOptions<Size>& options = {}) : kernel_(kernel), options_(options) {}
  /// Visits nothing, since there are no parameters.
  void visit(Visitor& /*visitor*/) override {}
  /// Pools each channel of x.
  [[nodiscard]] Tensor operator()(const Tensor& x) const { return Function(x, kernel_, options_); }

 private:
  Size kernel_;
  PoolOptions<Size> options_;
};

/// The function `max_pool1d` as a layer.
using MaxPool1d = Pool<std::int64_t, max_pool1d>;

/// The function `max_pool2d` as a layer.
using MaxPool2d = Pool<Size2, max_pool2d>;

/// The function `avg_pool1d` as a layer.
using AvgPool1d = Pool<std::int64_t, avg_pool1d>;

/// The function `avg_pool2d` as a layer.
using AvgPool2d = Pool<Size2, avg_pool2d>;

}  // namespace norma::nn
