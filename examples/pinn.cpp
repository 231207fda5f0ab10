// A physics-informed neural network. It learns the motion of a damped spring, u'' + 2δ·u' + ω²·u = 0 with u(0) = 1 and
// u'(0) = 0, from the equation alone. The loss has a second derivative in it, so training takes a third.
#include <cmath>
#include <iostream>
#include <norma/norma.hpp>
#include <numbers>

using namespace norma;

constexpr double kDelta = 1, kOmega = 6;
constexpr int kPoints = 64, kWidth = 32, kSteps = 4000;

Tensor exact(const Tensor& t) {
  const double frequency = std::sqrt(kOmega * kOmega - kDelta * kDelta);
  return exp(-kDelta * t) * (cos(frequency * t) + kDelta / frequency * sin(frequency * t));
}

// Evenly spaced times from 0 to 1, as a column.
Tensor times(int count, Device device) { return arange(count, {.device = device}).reshape({count, 1}) / (count - 1); }

int main() {
  manual_seed(1);
  const Device device = Device::best();
  const auto activation = [](const Tensor& x) { return tanh(x); };
  nn::Sequential network(nn::Linear(1, kWidth), activation, nn::Linear(kWidth, kWidth), activation,
                         nn::Linear(kWidth, 1));
  network.to(device);
  // This form meets both initial conditions, whatever the network does.
  const auto solution = [&](const Tensor& t) { return 1 + t * t * network(2 * t - 1) * kOmega; };

  optim::AdamW optimizer(network, {.beta2 = 0.99, .weight_decay = 0});
  const Tensor t = times(kPoints, device).set_requires_grad();
  for (int step = 0; step < kSteps; ++step) {
    Tape tape;
    const Tensor u = solution(t);
    // Each u depends on its own t alone, so the gradient of their sum holds all the derivatives.
    const Tensor velocity = tape.gradients(sum(u), {t}, {.record = true})[0];
    const Tensor acceleration = tape.gradients(sum(velocity), {t}, {.record = true})[0];
    const Tensor loss = mean(pow(acceleration + 2 * kDelta * velocity + kOmega * kOmega * u, 2));
    optimizer.zero_grad();
    tape.backward(loss);
    optimizer.set_lr(5e-3 * (1 + std::cos(std::numbers::pi * step / kSteps)));
    optimizer.step();
    if (step % 500 == 0) std::cout << "step " << step << ": loss " << loss.item<double>() << '\n';
  }

  const Tensor fresh = times(1000, device);
  const double error = max(abs(solution(fresh) - exact(fresh))).item<double>();
  std::cout << "largest error at 1000 points: " << error << '\n';
  return error < 1e-3 ? 0 : 1;
}
