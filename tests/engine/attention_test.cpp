// Attention, dropout and embeddings.
#include "tests/support/test.hpp"

namespace {

/// One head of one sample, by the formula. `sees(query, key)` is the mask.
Values plain_attention(const Tensor& q, const Tensor& k, const Tensor& v,
                       const std::function<bool(int64_t, int64_t)>& sees) {
  const Values scores = values(matmul(q, k.transpose(-1, -2)) / std::sqrt(q.size(-1))), rows = values(v);
  const int64_t keys = k.size(-2), width = v.size(-1);
  Values out(q.size(-2) * width);
  for (int64_t query = 0; query < q.size(-2); ++query) {
    const auto weight = [&](int64_t key) { return sees(query, key) ? std::exp(scores[query * keys + key]) : 0; };
    double total = 0;
    for (int64_t key = 0; key < keys; ++key) total += weight(key);
    for (int64_t key = 0; key < keys; ++key) {
      for (int64_t i = 0; sees(query, key) && i < width; ++i)
        out[query * width + i] += weight(key) / total * rows[key * width + i];
    }
  }
  return out;
}

}  // namespace

DEVICE_TEST("attention: follows the formula under each mask, and padding may hold NaN") {
  const TensorOptions options = {DType::f64, device};
  const Tensor q = randn({3, 2, 4, 3}, options), k = randn({3, 2, 5, 3}, options), v = randn({3, 2, 5, 2}, options);
  const Tensor mask = tensor({{0, 0, 0, 1, 1}, {1, 1, 0, 0, 0}, {1, 1, 1, 1, 1}}, {DType::boolean, device});
  const Values padded = values(mask);
  for (const bool causal : {false, true}) {
    for (const bool pads : {false, true}) {
      const auto spoilt = [&](const Tensor& x) { return pads ? where(eq(mask, 0).reshape({3, 1, 5, 1}), x, kNan) : x; };
      const auto attend = [&](const Tensors& t) {
        return scaled_dot_product_attention(t[0], spoilt(t[1]), spoilt(t[2]), {causal, pads ? mask : Tensor()});
      };
      const Tensor y = attend({q, k, v});
      for (int64_t i = 0; i < 6; ++i) {
        const auto head = [&](const Tensor& x) { return x.slice(0, i / 2, i / 2 + 1).slice(1, i % 2, i % 2 + 1); };
        const auto sees = [&](int64_t query, int64_t key) {
          return (!causal || key <= query) && (!pads || padded[i / 2 * 5 + key] == 0);
        };
        CHECK(distance(head(y), plain_attention(head(q), head(k), head(v), sees)) < 1e-13);
      }
      CHECK(gradcheck(attend, {q, k, v}));
    }
  }
}

CPU_TEST("attention: inference in pieces of queries gives what one piece gives") {
  Tensor q = randn({1, 40, 350, 2});
  const auto attend = [&] { return scaled_dot_product_attention(q, q, q, {true, arange(350).reshape({1, -1}) > 340}); };
  const Tensor pieces = attend();
  const Tape tape;
  q.set_requires_grad();
  CHECK(distance(pieces, attend()) < 1e-6);
}

DEVICE_TEST("attention: the layer has PyTorch's parameters, and passes gradcheck") {
  nn::MultiheadAttention layer(6, 2, {.causal = true, .dropout = 0.5});
  const StateDict state = layer.state_dict();
  CHECK(state.size() == 4);
  CHECK(state.at("in_proj_weight").shape() == Shape(18, 6));
  CHECK(max(abs(state.at("in_proj_weight"))).item<double>() ==
        doctest::Approx(0.48).epsilon(0.02));  // sqrt(6 / 24) bounds it
  CHECK(values(cat({state.at("in_proj_bias"), state.at("out_proj.bias")}, 0)) == Values(24, 0));
  layer.to(device);
  const Tensor x = randn({2, 3, 6}, {.device = device}), memory = randn({2, 4, 6}, x.options());
  CHECK_FALSE(identical(layer(x), layer(x)));
  layer.train(false);
  CHECK(gradcheck(layer, x));
  const Tensor mask = tensor({{0, 0, 1, 1}, {0, 1, 0, 0}}, {DType::boolean, device});
  CHECK(gradcheck(layer, {x, memory}, [&](const Tensors& t) { return layer(t[0], t[1], t[1], mask); }));
  CHECK(layer(x.slice(1, 0, 0)).shape() == Shape(2, 0, 6));
}

DEVICE_TEST("dropout: keeps the mean, repeats with the seed, and rests outside training") {
  const Tensor x = ones(20000, {.device = device});
  nn::Dropout layer(0.25);
  manual_seed(5);
  const Tensor y = layer(x);
  CHECK(mean(eq(y, 0)).item<double>() == doctest::Approx(0.25).epsilon(0.01));
  CHECK(max(y).item<float>() == 4.0F / 3);
  CHECK_FALSE(identical(y, layer(x)));
  manual_seed(5);
  CHECK(identical(y, layer(x)));
  CHECK(max(dropout(x * kInf, 1)).item<double>() == 0);
  CHECK(gradcheck([](const Tensor& t) { return manual_seed(1), dropout(t, 0.4); }, x.slice(0, 0, 12)));
  layer.train(false);
  CHECK(identical(layer(x), x));
}

DEVICE_TEST("embedding: the layer starts standard normal, and passes gradcheck") {
  CHECK(mean(pow(nn::Embedding(100, 100).weight, 2)).item<double>() == doctest::Approx(1).epsilon(0.03));
  nn::Embedding layer(5, 3);
  layer.to(device);
  CHECK(gradcheck(layer, tensor({{4, 0}, {4, 2}}, {DType::i64, device})));
}

CPU_TEST("attention: misuse gets a message") {
  const Tensor x = zeros({2, 3, 4});
  CHECK_ERROR(scaled_dot_product_attention(x, zeros({2, 3, 5}), x), "shapes [2, 3, 4], [2, 3, 5] and [2, 3, 4]");
  CHECK_ERROR(scaled_dot_product_attention(x, x, x, {.padding_mask = zeros({2, 3})}), "needs boolean [2, 3]");
  CHECK_ERROR(dropout(x, kNan), "dropout: p is nan");
  CHECK_ERROR(nn::MultiheadAttention(6, 4), "width 6 and 4 heads");
  CHECK_ERROR(nn::MultiheadAttention(6, 2)(x), "needs [batch, length, 6]");
  CHECK_ERROR(nn::Embedding(-1, 2), "Embedding: got -1 rows");
}

DEVICE_TEST("attention: scores of 16-bit input are f32, so they neither overflow nor lose their differences") {
  for (const DType dtype : {DType::f16, DType::bf16}) {
    const TensorOptions options{dtype, device};
    const auto attend = [](const Tensors& in) { return scaled_dot_product_attention(in[0], in[1], in[2]); };
    const Tensors large =
        with_gradients(attend, {full({2, 5, 64}, 100), full({2, 5, 64}, 100), ones({2, 5, 64})}, options);
    CHECK(distance(large[0], Values(640, 1)) < 0x1p-7);
    for (const Tensor& result : large) CHECK(sum(ne(result * 0, 0)).item<int>() == 0);

    // The scores are 4096 and 4097, which 16 bits cannot tell apart.
    const Tensor q = tensor({{64, 1}}), k = tensor({{64, 0}, {64, 1}}), v = tensor({{0.0}, {1.0}});
    const auto second_weight = [&](const TensorOptions& to) {
      const auto moved = [&](const Tensor& x) { return x.to(to.dtype).to(to.device); };
      return scaled_dot_product_attention(moved(q), moved(k), moved(v), {.scale = 1});
    };
    CHECK(distance(second_weight(options), Values{1 / (1 + std::exp(-1))}) < 0x1p-8);
    const Autocast autocast(dtype);
    CHECK(second_weight({DType::f32, device}).dtype() == dtype);
    CHECK(distance(second_weight({DType::f32, device}), Values{1 / (1 + std::exp(-1))}) < 0x1p-8);
  }
}
