// Includes every header of release 0.1.0 by its name, and defines two functions that a user may well have written. If
// the namespace norma gained a function with either name, the calls below would become ambiguous.
#include <cmath>
#include <cstdio>
#include <norma/autocast.hpp>
#include <norma/autograd.hpp>
#include <norma/create.hpp>
#include <norma/device.hpp>
#include <norma/distributed.hpp>
#include <norma/dtype.hpp>
#include <norma/error.hpp>
#include <norma/files.hpp>
#include <norma/format.hpp>
#include <norma/gradcheck.hpp>
#include <norma/graph.hpp>
#include <norma/kernels.hpp>
#include <norma/nn/activations.hpp>
#include <norma/nn/attention.hpp>
#include <norma/nn/conv.hpp>
#include <norma/nn/dropout.hpp>
#include <norma/nn/embedding.hpp>
#include <norma/nn/flatten.hpp>
#include <norma/nn/gradcheck.hpp>
#include <norma/nn/group_norm.hpp>
#include <norma/nn/l2_norm.hpp>
#include <norma/nn/layer_norm.hpp>
#include <norma/nn/linear.hpp>
#include <norma/nn/module.hpp>
#include <norma/nn/pool.hpp>
#include <norma/nn/rms_norm.hpp>
#include <norma/nn/sequential.hpp>
#include <norma/nn/weight_norm.hpp>
#include <norma/norma.hpp>
#include <norma/norms.hpp>
#include <norma/ops.hpp>
#include <norma/optim.hpp>
#include <norma/shape.hpp>
#include <norma/tensor.hpp>
#include <norma/windows.hpp>

using namespace norma;

Tensor clamp(const Tensor& x, double low, double high) { return where(x > low, where(x < high, x, high), low); }

Tensor softplus(const Tensor& x) { return log(1 + exp(x)); }

// These options were literal types in the release, and have to stay so although they now hold tensors.
constexpr RowNormOptions kOptions = {.eps = 1e-6};
constexpr RowNormOptions kCopy = kOptions;
static_assert(kCopy.eps == 1e-6);

int main() try {
  const Tensor x = tensor({-2, 0, 2});
  const Tensor clamped = clamp(x, -1, 1);
  const Tensor smooth = softplus(x);
  fmt::print("{}\n{}\n{}\n", clamped, smooth, rms_norm(x, 3, {}, kCopy));
  const bool clamps = clamped.to_vector<float>() == std::vector<float>{-1, 0, 1};
  const bool smooths = std::abs(smooth.to_vector<double>()[1] - std::log(2.0)) < 1e-6;
  return clamps && smooths && gradcheck(softplus, x) ? 0 : 1;
} catch (const std::exception& error) {
  std::puts(error.what());
  return 1;
}
