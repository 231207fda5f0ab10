#include "tests/support/test.hpp"

DEVICE_TEST("gradients: a recorded pass gives the second and the third derivative") {
  const Tensor x = tensor({1, 2, 3}).to(device).set_requires_grad();
  Tape tape;
  const Tensor first = tape.gradients(sum(pow(x, 3) * x), {x}, {.record = true})[0];
  const Tensor second = tape.gradients(sum(first), {x}, {.record = true})[0];
  const Tensor third = tape.gradients(sum(second), {x})[0];
  CHECK(values(first) == Values{4, 32, 108});
  CHECK(values(second) == Values{12, 48, 108});
  CHECK(values(third) == Values{24, 48, 72});
  CHECK(!x.grad().defined());
}
