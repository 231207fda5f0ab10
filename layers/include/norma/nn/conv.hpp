#pragma once

#include <norma/conv.hpp>
#include <norma/export.hpp>
#include <norma/nn/module.hpp>

namespace norma::nn {

template <class Size>
struct ConvConfig {
  Size stride = 1;
  Size padding = 0;
  Size dilation = 1;
  std::int64_t groups = 1;
  bool bias = true;
};

/// The weight is [out, in / groups, kernel...]. It and the bias start uniform in ±1/sqrt(the inputs of one output).
template <class Size>
class NORMA_API Conv : public Module {
 public:
  Conv(std::int64_t in, std::int64_t out, Size kernel, const ConvConfig<Size>& config = {});
  void visit(Visitor& visitor) override;
  [[nodiscard]] Tensor operator()(const Tensor& x) const { return with_weight(x, weight); }
  [[nodiscard]] Tensor with_weight(const Tensor& x, const Tensor& weight) const;

  Tensor weight, bias;

 private:
  ConvOptions<Size> options_;
};
extern template class Conv<std::int64_t>;
extern template class Conv<Size2>;

using Conv1dConfig = ConvConfig<std::int64_t>;
using Conv2dConfig = ConvConfig<Size2>;
using Conv1d = Conv<std::int64_t>;
using Conv2d = Conv<Size2>;

}  // namespace norma::nn
