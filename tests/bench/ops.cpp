#include "tests/bench/ops.hpp"

#include <algorithm>

#include "tests/bench/large_tensors.hpp"

namespace bench {
namespace {

std::vector<Op> ops_on(const Tensor& a, const Tensor& b) {
  using In = const std::vector<Tensor>&;
  const int64_t rows = a.size(0), width = a.size(1);
  const auto vector = [&](const Shape& shape) { return rand(shape, a.options()); };
  const Tensor odd = a.reshape(-1).slice(0, 0, rows * (width - 1)).reshape({rows, width - 1});
  const Tensor images = a.reshape({-1, 64, 32, 32});
  const DType other = a.dtype() == DType::f32 ? DType::bf16 : DType::f32;
  const auto add = [](In in) { return in[0] + in[1]; };
  return {{"a * 2", {a}, [](In in) { return in[0] * 2; }},
          {"relu", {a}, [](In in) { return relu(in[0]); }},
          {"exp", {a}, [](In in) { return exp(in[0]); }},
          {"silu", {a}, [](In in) { return silu(in[0]); }},
          {"gelu", {a}, [](In in) { return gelu(in[0]); }},
          {"tanh", {a}, [](In in) { return tanh(in[0]); }},
          {"log", {b}, [](In in) { return log(in[0]); }},
          {"sin", {a}, [](In in) { return sin(in[0]); }},
          {"square", {a}, [](In in) { return pow(in[0], 2); }},
          {"pow", {b}, [](In in) { return pow(in[0], 1.7); }},
          {"cast", {a}, [other](In in) { return in[0].to(other); }},
          {"a + b", {a, b}, add},
          {"a / b", {a, b}, [](In in) { return in[0] / in[1]; }},
          {"a < b", {a, b}, [](In in) { return in[0] < in[1]; }},
          {"where", {a < b, a, b}, [](In in) { return where(in[0], in[1], in[2]); }},
          {"a + b of another dtype", {a, b.to(other)}, add},
          {"a + row", {a, vector(width)}, add},
          {"a + column", {a, vector({rows, 1})}, add},
          {"images + channel", {images, vector({64, 1, 1})}, add},
          {"odd width + row", {odd, vector(width - 1)}, add},
          {"sum", {a}, [](In in) { return sum(in[0]); }},
          {"sum of each row", {a}, [](In in) { return sum(in[0], 1); }},
          {"sum of each column", {a}, [](In in) { return sum(in[0], 0); }},
          {"sum of each odd row", {odd}, [](In in) { return sum(in[0], 1); }},
          {"sum of each odd column", {odd}, [](In in) { return sum(in[0], 0); }},
          {"sum of each channel",
           {images},
           [](In in) {
             return sum(in[0], {0, 2, 3});
           }},
          {"max", {a}, [](In in) { return max(in[0]); }},
          {"max of each row", {a}, [](In in) { return max(in[0], 1); }},
          {"argmax of each row", {a}, [](In in) { return argmax(in[0], 1); }}};
}

/// The first elements of x, with as long a first axis as they fill.
Tensor leading(const Tensor& x, const Shape& shape) {
  const int64_t each = shape.with(0, 1).numel();
  return x.reshape(-1).slice(0, 0, x.numel() / each * each).reshape(shape);
}

Tensor last_channels(const Tensor& x, int64_t channels, int64_t side) {
  return leading(x, {-1, side, side, channels}).permute({0, 3, 1, 2}).channels_last();
}

void time_both_passes(const LargeTensors& large, const std::string& name, const Tensor& x, const Tensor& dy,
                      const std::function<Tensor(const Tensor&)>& op, bool backward_reads_x) {
  large.print(name, large.time([&] { (void)op(x); }), 2 * bytes_of(x), false);
  large.print(name + " backward", large.time_backward(op, x, dy), (backward_reads_x ? 3 : 2) * bytes_of(x),
              backward_reads_x);
}

void time_softmax(const LargeTensors& large) {
  for (const int64_t width : {128, 197, 512, 1000, 1024, 4096, 12000, 32768, 50257, 50304, 131072, 262144}) {
    const Tensor x = leading(large.a, {-1, width}), dy = leading(large.b, {-1, width});
    time_both_passes(
        large, fmt::format("softmax of {}", width), x, dy, [](const Tensor& t) { return softmax(t); }, true);
    time_both_passes(
        large, fmt::format("log_softmax of {}", width), x, dy, [](const Tensor& t) { return log_softmax(t); }, true);
    const Tensor labels = (rand(x.size(0), {.device = x.device()}) * double(width - 1)).to(DType::i64);
    for (const double smoothing : {0.0, 0.1}) {
      if (smoothing > 0 && width != 1000 && width != 50257) continue;
      const auto both_passes = [&] {
        Tape tape;
        tape.backward(cross_entropy(x.detach().set_requires_grad(), labels, {.label_smoothing = smoothing}));
      };
      large.print(fmt::format("{}cross_entropy of {} both passes", smoothing > 0 ? "smoothed " : "", width),
                  large.time(both_passes), 3 * bytes_of(x), true);
    }
  }
}

void time_dropout(const LargeTensors& large) {
  const auto drop = [](const Tensor& x) { return dropout(x, 0.1); };
  time_both_passes(large, "dropout", large.a, large.b, drop, false);
  for (const int64_t side : {64, 14}) {
    const Tensor x = last_channels(large.a, 320, side);
    large.print(fmt::format("dropout of channels-last 320x{0}x{0}", side), large.time([&] { (void)drop(x); }),
                2 * bytes_of(x), false);
  }
}

std::vector<Op> layout_ops_on(const Tensor& a, const Tensor& b) {
  using In = const std::vector<Tensor>&;
  const DType other = a.dtype() == DType::f32 ? DType::bf16 : DType::f32;
  const auto dense = [](In in) { return in[0].contiguous(); };
  const auto add = [](In in) { return in[0] + in[1]; };
  const auto cast = [other](In in) {
    Tensor out = empty(in[0].shape(), {other, in[0].device()});
    out.copy_from(in[0]);
    return out;
  };
  const Tensor bias = rand({320, 1, 1}, a.options());
  std::vector<Op> ops = {
      {"transpose of 4096 columns", {a.transpose(0, 1)}, dense},
      {"transpose of 4096 columns with a cast", {a.transpose(0, 1)}, cast},
      {"transpose of 4095 columns", {leading(a, {-1, 4095}).transpose(0, 1)}, dense},
      {"transpose to 4095 columns", {leading(a, {-1, 8, 4095}).reshape({4095, -1}).transpose(0, 1)}, dense},
      {"transposes of 1024x64", {leading(a, {-1, 1024, 64}).transpose(1, 2)}, dense},
      {"3x3 weight to channels-last with a cast", {leading(a, {-1, 320, 3, 3}).permute({0, 2, 3, 1})}, cast},
      {"3x3 weight from channels-last with a cast", {last_channels(a, 320, 3)}, cast},
      {"residual of another dtype", {a, b.to(other)}, add},
      {"channels-first + bias", {leading(a, {-1, 320, 64, 64}), bias}, add},
      {"channels-last + bias", {last_channels(a, 320, 64), bias}, add},
      {"channels-last + bias of another dtype", {last_channels(a, 320, 64), bias.to(other)}, add}};
  for (const auto& [channels, side] : {std::pair(320, 64), {3, 224}, {1024, 14}, {2048, 7}}) {
    const std::string image = fmt::format("{0}x{1}x{1}", channels, side);
    ops.push_back({image + " to channels-last", {leading(a, {-1, channels, side, side}).permute({0, 2, 3, 1})}, dense});
    ops.push_back({image + " from channels-last", {last_channels(a, channels, side)}, dense});
  }
  return ops;
}

/// The bytes of a backward pass are those of dy, and of writing the table's gradient once.
void time_embedding(const LargeTensors& large) {
  const Device device = large.a.device();
  for (const auto& [rows, width, count] :
       {std::tuple<int64_t, int64_t, int64_t>(50304, 768, 16384), {1 << 22, 1, 1 << 22}, {100, 128, 4096}}) {
    const Tensor table = leading(large.a, {-1, width}).slice(0, 0, rows),
                 dy = leading(large.b, {-1, width}).slice(0, 0, count);
    const Tensor uniform = rand(count, {DType::f64, device});
    const std::string name = fmt::format("embedding of {} in {}x{}", count, rows, width);
    for (const auto& [kind, share] :
         {std::pair("uniform", uniform), {"skewed", pow(uniform, 8)}, {"equal", uniform * 0}}) {
      const Tensor tokens = (share * double(rows)).to(DType::i64);
      const auto look_up = [&](const Tensor& t) { return embedding(t, tokens); };
      if (kind == std::string_view("uniform"))
        large.print(name, large.time([&] { (void)look_up(table); }), 2 * bytes_of(dy), false);
      large.print(fmt::format("{} backward with {} tokens", name, kind), large.time_backward(look_up, table, dy),
                  bytes_of(dy) + bytes_of(table), false);
    }
  }
}

/// A small classifier's loss, whose time is that of its launches.
void time_small_loss(const LargeTensors& large) {
  const Tensor logits = leading(large.a, {-1, 10}).slice(0, 0, 128), labels = zeros(128, {DType::i64, logits.device()});
  constexpr int kRepeats = 50;
  const double time = large.time([&] {
    for (int i = 0; i < kRepeats; ++i) {
      Tape tape;
      tape.backward(cross_entropy(logits.detach().set_requires_grad(), labels));
    }
  });
  fmt::print("cross_entropy of 128x10 both passes,{},{:.2f},\n", logits.dtype(), time / kRepeats);
}

/// The tape's start and end are part of the cost.
void time_tiny_op(Clock& clock) {
  constexpr int kChain = 100;
  const Tensor leaf = ones(4).set_requires_grad();
  const auto chain = [&](const auto& op) {
    const auto run = [&] {
      const Tape tape;
      Tensor y = leaf;
      for (int i = 0; i < kChain; ++i) y = op(y);
    };
    return microseconds(clock, run, 100) / kChain;
  };
  fmt::print("recorded a + b of 4 elements,f32,{:.3f},\n", chain([&](const Tensor& y) { return y + leaf; }));
  fmt::print("recorded a * b of 4 elements,f32,{:.3f},\n", chain([&](const Tensor& y) { return y * leaf; }));
  fmt::print("recorded relu of 4 elements,f32,{:.3f},\n", chain([](const Tensor& y) { return relu(y); }));
}

}  // namespace

void time_ops(Device device, Clock& clock, const std::vector<std::string>& groups) {
  const auto wanted = [&](const char* group) { return groups.empty() || std::ranges::count(groups, group) > 0; };
  fmt::print("op,dtype,us,of_stream\n");
  if (!device.is_cuda() && wanted("basic")) time_tiny_op(clock);
  for (const DType dtype : {DType::f32, DType::bf16}) {
    const LargeTensors large(dtype, device, clock);
    if (wanted("basic")) large.time_each(ops_on(large.a, large.b));
    if (wanted("softmax")) time_softmax(large), time_small_loss(large);
    if (wanted("dropout")) time_dropout(large);
    if (wanted("layout")) large.time_each(layout_ops_on(large.a, large.b));
    if (wanted("embedding")) time_embedding(large);
    if (wanted("forms") && dtype == DType::bf16) time_forms(large);
  }
}

}  // namespace bench
