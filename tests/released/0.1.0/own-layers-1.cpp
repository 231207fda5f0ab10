#include <algorithm>
#include <cmath>
#include <norma/norma.hpp>
#include <ostream>
#define DOCTEST_CONFIG_IMPLEMENT_WITH_MAIN
#include <doctest/doctest.h>
using namespace norma;
struct Block : nn::Module {
  explicit Block(std::int64_t width) : norm(width), project(width, width), gain(ones(width).set_requires_grad()) {}

  void visit(nn::Visitor& visitor) override {
    visitor.module("norm", norm);
    visitor.module("project", project);
    visitor.parameter("gain", gain);
  }
  Tensor operator()(const Tensor& x) const { return x + gain * project(silu(norm(x))); }

  nn::RMSNorm norm;
  nn::Linear project;
  Tensor gain;
};

TEST_CASE("Block") {
  Block block(8);
  CHECK(gradcheck(block, randn({4, 8})));
  CHECK(block.state_dict().contains("project.weight"));
}
Tensor softplus(const Tensor& x) {
  std::vector<double> values = x.to_vector<double>();
  for (double& v : values) v = std::max(v, 0.0) + std::log1p(std::exp(-std::abs(v)));
  const Tensor y = from_vector(values, x.shape()).to(x.dtype()).to(x.device());
  return record("softplus", y, {x}, [x = save(x)](const Tensor& dy) { return std::vector{dy * sigmoid(x.get())}; });
}

TEST_CASE("softplus") { CHECK(gradcheck(softplus, randn({3, 5}))); }
TEST_CASE("a wrong gradient is found") {
  const auto square = [](const Tensor& x) {
    return record("square", pow(x.detach(), 2), {x}, [x = save(x)](const Tensor& dy) {
      return std::vector{dy * x.get()};  // lacks a factor of 2
    });
  };
  CHECK_FALSE(gradcheck(square, randn(4)));
}

TEST_CASE("several inputs") {
  const auto product = [](const std::vector<Tensor>& in) { return matmul(in[0], in[1]); };
  CHECK(gradcheck(product, {randn({2, 3}), randn({3, 4})}));

  nn::GroupNorm norm(2, 4);
  const auto call = [&](const std::vector<Tensor>& in) { return norm(in[0], in[1]); };
  CHECK(gradcheck(norm, {randn({3, 4, 6}), arange(6).expand({3, 6}) > 4}, call));  // the mask is not varied
}
