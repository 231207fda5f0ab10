#include <iostream>
#include <norma/norma.hpp>
using namespace norma;

Tensor labels_of(const Tensor& points) { return (sum(points * points, 1) < 1.4).to(DType::i64); }

int main() {
  manual_seed(1);
  const Device device = Device::best();  // the first GPU, else the CPU
  const Tensor points = randn({2048, 2}, {.device = device});
  const Tensor labels = labels_of(points);

  nn::Sequential model(nn::Linear(2, 32), nn::LayerNorm(32), nn::GELU(), nn::Linear(32, 2));
  model.to(device);
  optim::AdamW optimizer(model, {.lr = 1e-2});

  const std::int64_t batch = 64;
  for (int epoch = 1; epoch <= 10; ++epoch) {
    const Tensor order = randperm(points.size(0), device);
    Tensor loss;
    for (std::int64_t first = 0; first < order.size(0); first += batch) {
      const Tensor chosen = order.slice(0, first, first + batch);
      Tape tape;  // records until the end of this block
      loss = cross_entropy(model(index_select(points, 0, chosen)), index_select(labels, 0, chosen));
      optimizer.zero_grad();
      tape.backward(loss);
      optimizer.step();
    }
    std::cout << "epoch " << epoch << ": loss " << loss.item<float>() << '\n';
  }

  model.train(false);  // for layers such as Dropout
  const Tensor fresh = randn({1000, 2}, {.device = device});
  const double accuracy = mean(eq(argmax(model(fresh), 1), labels_of(fresh))).item<double>();
  std::cout << "accuracy " << accuracy << '\n';
  save_safetensors("circle.safetensors", model.state_dict());
  return accuracy > 0.9 ? 0 : 1;
}
