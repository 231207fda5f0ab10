// A program that says `using namespace norma;` may have functions named as those of norma::ops. If one of them were in
// `norma` too, or were found through a Tensor argument, its call here would be ambiguous.
#include "tests/support/test.hpp"

using namespace norma;

namespace {

struct Own {};
using Given = const Tensor&;

// clang-format off
Own clamp(Given, std::optional<double>, std::optional<double>) { return {}; }
Own minimum(Given, Given) { return {}; }
Own maximum(Given, Given) { return {}; }
Own logical_not(Given) { return {}; }
Own masked_fill(Given, Given, double) { return {}; }
Own leaky_relu(Given, double) { return {}; }
Own softplus(Given) { return {}; }
Own l1_loss(Given, Given) { return {}; }
Own rotary(Given, Given, Given) { return {}; }
Own min(Given) { return {}; }
Own var(Given) { return {}; }
Own cumsum(Given, int) { return {}; }
Own sort(Given) { return {}; }
Own topk(Given, int64_t) { return {}; }
Own unsqueeze(Given, int) { return {}; }
Own select(Given, int, int64_t) { return {}; }
Own split(Given, int64_t) { return {}; }
Own stack(const Tensors&) { return {}; }
Own gather(Given, int, Given) { return {}; }
Own tril(Given) { return {}; }
Own pad(Given, const std::vector<int64_t>&) { return {}; }
Own zeros_like(Given) { return {}; }
Own randint(int64_t, const Shape&) { return {}; }
Own multinomial(Given, int64_t) { return {}; }
// clang-format on

struct Sorted {};

template <class... Results>
bool are_own(const Results&... /*results*/) {
  return (std::is_same_v<Results, Own> && ...);
}

}  // namespace

CPU_TEST("names: a program's own functions do not clash with those of norma::ops") {
  const Tensor x = ones(2);
  CHECK(are_own(clamp(x, 0, 1), minimum(x, x), maximum(x, x), logical_not(x), masked_fill(x, x, 0), leaky_relu(x, 0.1),
                softplus(x), l1_loss(x, x), rotary(x, x, x), min(x), var(x), cumsum(x, 0), sort(x), topk(x, 1),
                unsqueeze(x, 0), select(x, 0, 0), split(x, 1), stack(Tensors{x}), gather(x, 0, x), tril(x),
                pad(x, {1, 1}), zeros_like(x), randint(2, x.shape()), multinomial(x, 1)));
  CHECK(std::is_empty_v<Sorted>);
}

CPU_TEST("names: a number is no axis, so that max(x, 0.5) does not compile") {
  CHECK(std::is_convertible_v<int64_t, Axes>);
  CHECK_FALSE(std::is_convertible_v<double, Axes>);
}

CPU_TEST("names: norma::ops has the functions of norma too") {
  CHECK(ops::sum(ops::max(ops::tensor({{1, 2}, {4, 3}}), 1)).item<double>() == 6);
  nn::Linear layer(2, 2);
  CHECK(ops::gradcheck(layer, ops::randn({1, 2})));
}
