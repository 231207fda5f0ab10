// What clip_grad_norm computes, and which buffers it writes.
#include "tests/support/guards.hpp"
#include "tests/support/test.hpp"

namespace {

Tensor parameter_with(const Tensor& grad) {
  Tensor parameter = empty(grad.shape(), grad.options()).set_requires_grad();
  parameter.set_grad(grad);
  return parameter;
}

/// Clips, and compares with a plain loop. The factor is rounded to the dtype that the product is computed in.
void check_clip(const Tensors& parameters, double max_norm) {
  Tensors before;
  long double squares = 0;
  for (const Tensor& parameter : parameters) {
    before.push_back(parameter.grad().clone());
    for (const double value : values(before.back())) squares += value * value;
  }
  const auto norm = static_cast<double>(std::sqrt(squares));
  const Tensor result = optim::clip_grad_norm(parameters, max_norm);
  CHECK(distance(result, Values{norm}) < (result.dtype() == DType::f64 ? 1e-13 : 1e-7));
  const double factor = norm > max_norm ? max_norm / (norm + 1e-6) : 1;
  int wrong = 0;
  for (std::size_t i = 0; i < parameters.size(); ++i) {
    const double tolerance = before[i].dtype() == DType::f64 ? 1e-13 : 0;
    wrong += distance(parameters[i].grad(), before[i] * factor) <= tolerance ? 0 : 1;
  }
  CHECK(wrong == 0);
}

}  // namespace

DEVICE_TEST("clip: agrees with a plain loop, for any sizes, dtypes and number of gradients") {
  const GuardBytes guards(device);
  for (const DType dtype : kFloats) {
    Tensors parameters;
    for (const int64_t size : {1, 0, 7, 768, 2048, 4096, 8192, 8193, 20001}) {
      parameters.push_back(parameter_with(randn(size, {dtype, device})));
    }
    check_clip(parameters, kInf);
    check_clip(parameters, 3);
    CHECK(optim::clip_grad_norm(parameters, 0).dtype() == (dtype == DType::f64 ? dtype : DType::f32));
    CHECK(values(parameters.back().grad()) == Values(20001, 0));
  }
  // On a GPU, these take the long list of arguments, and then several batches. One has more chunks than a grid's
  // blocks.
  for (const int count : {97, 1700}) {
    Tensors parameters;
    for (int i = 0; i < count; ++i) {
      const int64_t size = i == 40 ? (device.is_cuda() ? 3000000 : 50000) : 1 + i % 50;
      parameters.push_back(parameter_with(randn(size, {kFloats[i % 4], device})));
    }
    check_clip(parameters, 20);
  }
}

DEVICE_TEST("clip: squares do not overflow, NaN changes nothing, and a tied parameter counts once") {
  for (const auto& [dtype, size] : {std::pair{DType::f16, 6e4}, {DType::bf16, 1e30}, {DType::f32, 1e30}}) {
    check_clip({parameter_with(full(5000, size, {dtype, device}))}, 1);
  }
  const TensorOptions options{.device = device};
  const Tensor tied = parameter_with(tensor({3, 4}, options));
  CHECK(optim::clip_grad_norm({tied, Tensor(), tied, zeros(1)}, 1).item<double>() == 5);
  CHECK(distance(tied.grad(), {0.6, 0.8}) < 1e-6);

  const Tensor broken = parameter_with(tensor({kNan, 7}, options));
  CHECK(std::isnan(optim::clip_grad_norm({broken}, 1).item<double>()));
  CHECK(identical(broken.grad(), tensor({kNan, 7}, options)));
  const Tensor infinite = parameter_with(tensor({kInf, 7}, options));
  CHECK(optim::clip_grad_norm({infinite}, 1).item<double>() == kInf);
  CHECK(identical(infinite.grad(), tensor({kNan, 0}, options)));

  CHECK(optim::clip_grad_norm({}, 1).item<double>() == 0);
  CHECK(optim::clip_grad_norm({parameter_with(zeros(0, options))}, 1).device() == device);
  CHECK_ERROR(optim::clip_grad_norm({tied}, kNan), "max_norm is nan");
}

DEVICE_TEST("clip: a handle to an old gradient keeps its values") {
  const TensorOptions options{.device = device};
  for (const double max_norm : {1.0, 1000.0}) {
    const Tensor given = randn(5000, options), lender = randn(10, options);
    const Tensors parameters = {parameter_with(given), parameter_with(randn(10, options)),
                                parameter_with(randn(10, options)), parameter_with(randn(10, options)),
                                parameter_with(from_blob(lender.data_ptr(), 10, options))};
    const Tensors kept = {given, parameters[1].grad(), parameters[2].grad().slice(0, 2, 4), lender};
    Tensors copies;
    for (const Tensor& handle : kept) copies.push_back(handle.clone());
    check_clip(parameters, max_norm);
    for (const Tensor& parameter : parameters) parameter.grad().fill(0);
    CHECK(identical(kept, copies));
  }
}

DEVICE_TEST("clip: gradients that share elements, or are strided, are each scaled once") {
  const TensorOptions options{.device = device};
  Tensors parameters;
  {
    const Tensor twice = randn(100, options), overlapping = randn(100, options);
    for (const Tensor& grad : {twice, twice, overlapping.slice(0, 50, 100), overlapping.slice(0, 0, 51),
                               randn({9, 5}, options).transpose(0, 1), randn(1, options).expand(30)}) {
      parameters.push_back(parameter_with(grad));
    }
  }
  check_clip(parameters, 1);
}

DEVICE_TEST("clip: works in place on its own gradients and on parts of one bucket, with the same bits") {
  const GuardBytes guards(device);
  for (const DType dtype : kFloats) {
    Tensors parts, separate;
    {
      const Tensor bucket = randn(30000, {dtype, device});
      for (const auto& [begin, end] : {std::pair{20003, 30000}, {0, 3}, {3, 20003}}) {
        parts.push_back(parameter_with(bucket.slice(0, begin, end)));
        separate.push_back(parameter_with(bucket.slice(0, begin, end).clone()));
      }
    }
    const void *part = parts[2].grad().data_ptr(), *own = separate[2].grad().data_ptr();
    CHECK(identical(optim::clip_grad_norm(parts, 50), optim::clip_grad_norm(separate, 50)));
    for (std::size_t i = 0; i < parts.size(); ++i) CHECK(identical(parts[i].grad(), separate[i].grad()));
    check_clip(parts, 2);
    CHECK(parts[2].grad().data_ptr() == part);
    CHECK(separate[2].grad().data_ptr() == own);
  }
}

DEVICE_TEST("clip: an optimizer takes the same step whether or not the gradients are read before") {
  for (const DType dtype : kFloats) {
    const Tensor start = randn(3000, {dtype, device}), slope = randn(3000, {dtype, device});
    const auto trained = [&](bool reads, bool replays) {
      const Tensor parameter = start.clone().set_requires_grad();
      optim::SGD optimizer({{{{"p", parameter}}}}, {.lr = 0.5, .momentum = 0.9, .weight_decay = 0.1});
      const auto step = [&] {
        optimizer.zero_grad();
        Tape tape;
        tape.backward(sum(parameter * parameter * slope));
        optim::clip_grad_norm({parameter}, 3);
        if (reads) (void)parameter.grad();
        optimizer.step();
      };
      Graph graph(step);
      Tensors seen;
      for (int i = 0; i < 4; ++i) {
        replays ? graph() : step();
        seen.insert(seen.end(), {parameter.detach().clone(), parameter.grad().clone()});
      }
      return seen;
    };
    const Tensors expected = trained(true, false);
    CHECK(distance(ops::vector_norm(expected.back().to(DType::f64)), Values{3}) < 1e-2);
    CHECK(identical(trained(false, false), expected));
    CHECK(identical(trained(false, true), expected));
  }
}

DEVICE_TEST("clip: each call of a Graph decides anew, also on a gradient from outside") {
  const TensorOptions options{.device = device};
  Tensor slope = zeros(2, options), inner = zeros(2, options).set_requires_grad(), outer = zeros(2, options);
  Graph step([&] {
    inner.zero_grad();
    Tape tape;
    tape.backward(sum(inner * slope));
    optim::clip_grad_norm({inner, outer}, 1);
  });
  for (const double size : {0.25, 8.0, 0.125, 4.0, 0.25}) {
    slope.fill(size);
    outer.set_grad(slope);
    step();
    const Values expected(2, std::min(size, 0.5));
    CHECK(distance(inner.grad(), expected) < 1e-6);
    CHECK(distance(outer.grad(), expected) < 1e-6);
    CHECK(values(slope) == Values(2, size));
  }
}
