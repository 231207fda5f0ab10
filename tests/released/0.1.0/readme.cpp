#include <iostream>
#include <norma/norma.hpp>
using namespace norma;

int main() {
  const Device device = Device::best();
  nn::Sequential model(nn::Linear(16, 64), nn::LayerNorm(64), nn::GELU(), nn::Linear(64, 4));
  model.to(device);
  optim::AdamW optimizer(model, {.lr = 1e-2});

  const Tensor x = randn({256, 16}, {.device = device});
  const Tensor labels = argmax(x.slice(1, 0, 4), 1);
  for (int step = 1; step <= 200; ++step) {
    Tape tape;  // records while it lives
    const Tensor loss = cross_entropy(model(x), labels);
    optimizer.zero_grad();
    tape.backward(loss);
    optimizer.step();
    if (step == 200) std::cout << "loss " << loss.item<float>() << '\n';
  }
  std::cout << gradcheck(model, x) << '\n';  // in doctest: CHECK(gradcheck(model, x))
}
