// A whole training loop. A small MLP learns which of three rings a point lies in, once with each of the five norms.
#include <iostream>
#include <norma/norma.hpp>

using namespace norma;

constexpr std::int64_t kSamples = 2048, kBatch = 128, kWidth = 64, kClasses = 3, kEpochs = 15;

// The class of a point is 0, 1 or 2, by its distance from the origin. No linear model can learn that.
Tensor labels_of(const Tensor& points) {
  const Tensor radius = sqrt(sum(points * points, 1));
  return (radius > 0.9).to(DType::i64) + (radius > 1.5).to(DType::i64);
}

// Trains a model whose first layer is `hidden`, and returns whether it has learnt.
bool train(const char* name, nn::Sequential hidden) {
  const Device device = Device::best();  // the first GPU, or else the CPU
  const Tensor points = randn({kSamples, 2}, {.device = device});
  const Tensor labels = labels_of(points);

  nn::Sequential model(std::move(hidden), nn::GELU(), nn::Linear(kWidth, kClasses));
  model.to(device);
  optim::AdamW optimizer(model, {.lr = 2e-2});

  for (int epoch = 0; epoch < kEpochs; ++epoch) {
    const Tensor order = randperm(kSamples, device);
    for (std::int64_t first = 0; first < kSamples; first += kBatch) {
      const Tensor batch = order.slice(0, first, first + kBatch);
      Tape tape;  // records until the end of this block
      const Tensor logits = model(index_select(points, 0, batch));
      const Tensor loss = cross_entropy(logits, index_select(labels, 0, batch));
      optimizer.zero_grad();
      tape.backward(loss);  // adds to each parameter's grad()
      optimizer.step();
    }
  }

  // Test on new points. No tape is alive here, so nothing is recorded.
  const Tensor fresh = randn({1000, 2}, {.device = device});
  const double accuracy = mean(eq(argmax(model(fresh), 1), labels_of(fresh))).item<double>();
  std::cout << name << ": test accuracy " << accuracy << '\n';
  return accuracy > 0.85;  // guessing gives about a third
}

int main() {
  manual_seed(1);
  const auto layer = [] { return nn::Linear(2, kWidth); };
  // A unit vector's elements are so small that GELU is almost linear on them, so scale them by sqrt(kWidth).
  const auto rescale = [](const Tensor& x) { return x * 8; };

  bool learnt = train("LayerNorm", nn::Sequential(layer(), nn::LayerNorm(kWidth)));
  learnt &= train("RMSNorm", nn::Sequential(layer(), nn::RMSNorm(kWidth)));
  learnt &= train("GroupNorm", nn::Sequential(layer(), nn::GroupNorm(/*groups=*/4, kWidth)));
  learnt &= train("L2Norm", nn::Sequential(layer(), nn::L2Norm(), rescale));
  learnt &= train("WeightNorm", nn::Sequential(nn::WeightNorm(layer())));  // normalises the weight, not the output
  return learnt ? 0 : 1;
}
