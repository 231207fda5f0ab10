// The example models against PyTorch's, as tests/bench/parity.py has recorded them.
#include "examples/apps/models/cnn.hpp"
#include "examples/apps/models/gpt.hpp"
#include "examples/apps/models/mlp.hpp"
#include "tests/support/test.hpp"

using namespace example;

namespace {

using Sizes = std::vector<int64_t>;

template <class Make>
void follow(const std::string& name, Device device, Make make) {
  const char* given = std::getenv("NORMA_PARITY_DIR");
  const std::filesystem::path folder = given != nullptr ? given : NORMA_SOURCE_DIR "/tests/examples/pytorch";
  const StateDict file = load_safetensors(folder / (name + ".safetensors"), device);
  StateDict weights;
  for (const auto& [key, value] : file) {
    if (key.starts_with("model.")) weights[key.substr(6)] = value;
  }
  for (const DType dtype : {DType::f64, DType::f32}) {
    auto model = make(file.at("sizes").to_vector<int64_t>());
    model.to(device);
    model.to(dtype);
    model.load_state_dict(weights);
    optim::AdamW optimizer(model, {.lr = 2e-3});
    const Tensor expected = file.at(fmt::format("losses.{}", dtype));
    REQUIRE(expected.numel() == 20);
    Tensors losses;
    for (int64_t step = 0; step < expected.numel(); ++step) {
      const auto batch = [&](const Tensor& all) {
        const Tensor one = index_select(all, 0, full({}, double(step % all.size(0)), {DType::i64, device}));
        return is_floating(one.dtype()) ? one.to(dtype) : one;
      };
      Tape tape;
      const Tensor loss = cross_entropy(model(batch(file.at("x"))), batch(file.at("labels")));
      optimizer.zero_grad();
      tape.backward(loss);
      optimizer.step();
      losses.push_back(loss.reshape(1));
    }
    const auto worst = max(abs(cat(losses, 0) - expected)).item<double>();
    CHECK_MESSAGE(worst < (dtype == DType::f64 ? 1e-9 : 1e-3), fmt::format("{} {}: {:.1e}", name, dtype, worst));
  }
}

}  // namespace

DEVICE_TEST("models: follow PyTorch's loss for 20 AdamW steps") {
  follow("mlp", device, [](const Sizes& s) { return make_mlp({s[0], s[1], {s[2], s[3]}}); });
  follow("cnn", device, [](const Sizes& s) { return make_cnn({1, s[0], s[0], s[1], {s[2], s[3]}, s[4], 0}); });
  follow("gpt", device, [](const Sizes& s) { return Gpt({s[0], s[1], s[2], s[3]}); });
}

DEVICE_TEST("models: the transformer does not see ahead, and the CNN takes images of one row") {
  Gpt gpt({8, 8, 2, 2});
  gpt.to(device);
  const Tensor logits = gpt(tensor({{1, 2, 3, 4}, {1, 2, 9, 9}}, {DType::u8, device}));
  const auto apart = [&](int64_t first) {
    const Tensor two = logits.slice(1, first, first + 2);
    return distance(two.slice(0, 0, 1), two.slice(0, 1, 2));
  };
  CHECK(apart(0) < 1e-6);
  CHECK(apart(2) > 1e-2);
  CHECK_ERROR(gpt(zeros({1, 9}, {DType::u8, device})), "needs [batch, up to 8]");
  CHECK(make_cnn({3, 1, 5, 4})(zeros({2, 3, 1, 5})).shape() == Shape(2, 4));
}
