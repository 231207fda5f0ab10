// Autograd in three steps: a tape, an operation of your own, and gradcheck. docs/internals/autograd.md draws this tape.
#include <iostream>
#include <norma/norma.hpp>

using namespace norma;

// `record` puts a result on the tape, with a function from the result's gradient to each input's gradient.
Tensor cube(const Tensor& x) {
  const Tensor y = pow(x.detach(), 3);  // detach() keeps pow itself off the tape
  return record("cube", y, {x}, [saved = save(x)](const Tensor& dy) {
    return std::vector{dy * 3 * pow(saved.get(), 2)};  // get() throws if x has been changed in place
  });
}

int main() {
  // 1. A tape records the operations on tensors that require a gradient, for as long as it lives.
  Tensor x = tensor({1, 2, 3}).set_requires_grad();
  const Tensor w = tensor({4, 5, 6}).set_requires_grad();
  Tape tape;
  const Tensor loss = sum(x * w + x);
  tape.backward(loss);  // runs the gradients of sum, + and *, in that order, and empties the tape
  std::cout << "dloss/dx = " << x.grad() << "\ndloss/dw = " << w.grad() << '\n';

  // By hand, dloss/dx is w + 1 and dloss/dw is x. x is used twice, so its two gradients have been added.
  const bool tape_is_right = x.grad().to_vector<float>() == std::vector<float>{5, 6, 7} &&
                             w.grad().to_vector<float>() == std::vector<float>{1, 2, 3};

  // 2. Your own operation is recorded like any other. backward adds to grad(), so clear the old gradient first.
  x.zero_grad();
  tape.backward(sum(cube(x)));
  std::cout << "d(x^3)/dx = " << x.grad() << '\n';
  const bool cube_is_right = x.grad().to_vector<float>() == std::vector<float>{3, 12, 27};

  // 3. gradcheck spares you the work by hand: it compares backward with central differences, in f64.
  const GradcheckReport report = gradcheck(cube, randn({2, 3}));
  std::cout << report << '\n';

  return tape_is_right && cube_is_right && report ? 0 : 1;
}
