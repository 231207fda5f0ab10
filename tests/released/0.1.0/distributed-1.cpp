#include <iostream>
#include <norma/distributed.hpp>
#include <norma/norma.hpp>
using namespace norma;

int main() {
  distributed::World world;  // new
  nn::Sequential model(nn::Linear(16, 64), nn::LayerNorm(64), nn::GELU(), nn::Linear(64, 4));
  model.to(world.device());
  distributed::DataParallel parallel(world, model);  // new
  optim::AdamW optimizer(model, {.lr = 1e-2});

  manual_seed(1);  // all ranks draw the same batch
  const distributed::Share share = world.share(250);
  const Tensor x = randn({250, 16}, {.device = world.device()}).slice(0, share.begin, share.end);
  const Tensor labels = argmax(x.slice(1, 0, 4), 1);
  for (int step = 1; step <= 200; ++step) {
    Tape tape;
    const Tensor loss = cross_entropy(model(x), labels);
    optimizer.zero_grad();
    parallel.backward(tape, loss, share.weight);  // in place of tape.backward(loss)
    optimizer.step();
    if (step == 200 && world.rank() == 0) std::cout << "loss " << loss.item<float>() << '\n';
  }
}
