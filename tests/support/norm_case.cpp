#include "tests/support/norm_case.hpp"

#include <array>
#include <norma/format.hpp>

namespace checks {

Shape NormCase::parameter_shape() const {
  if (kind == Kind::group) return shape[channel_axis()];
  if (kind == Kind::weight) return arg == kWholeTensor ? Shape() : Shape(shape[arg]);
  return {shape.end() - arg, shape.end()};
}

bool NormCase::has_samples() const {
  if (kind == Kind::layer || kind == Kind::rms) return arg < shape.rank();
  return kind == Kind::group || (kind != Kind::weight && (arg + shape.rank()) % shape.rank() != 0);
}

std::string NormCase::text() const {
  constexpr std::array kNames = {"layer", "rms", "l2", "normalize", "weight", "group"};
  std::string result =
      fmt::format("{} {} {} arg {} mean {} spread {}", kNames.at(int(kind)), dtype, shape, arg, mean, spread);
  const auto add = [&](const char* name, const auto& value) { result += fmt::format(" {} {}", name, value); };
  if (parameter_dtype) add("parameters", *parameter_dtype);
  if (out_dtype) add("out", *out_dtype);
  if (residual) add("residual", *residual);
  if (eps) add("eps", *eps);
  if (weight_offset != 0) add("offset", weight_offset);
  if (frozen != 0) add("frozen", frozen);
  for (const auto& [flag, name] : {std::pair{!weight, " no-weight"},
                                   {!bias, " no-bias"},
                                   {memory_efficient, " memory-efficient"},
                                   {channels_last, " channels-last"},
                                   {silu, " silu"},
                                   {masked, " masked"},
                                   {zero_padding, " zero-padding"},
                                   {!uses_out, " out-unused"},
                                   {!uses_sum, " sum-unused"}}) {
    if (flag) result += name;
  }
  return result;
}

NormInputs NormInputs::transformed(const std::function<Tensor(const Tensor&)>& change) const {
  NormInputs result = *this;
  for (Tensor* tensor :
       {&result.x, &result.weight, &result.bias, &result.residual, &result.mask, &result.dy, &result.dsum}) {
    if (tensor->defined()) *tensor = change(*tensor);
  }
  return result;
}

NormInputs draw_inputs(const NormCase& c, Device device) {
  const auto normal = [&](const Shape& shape, DType dtype, double mean, double spread) {
    if (mean == 0 && spread == 1) return randn(shape, {dtype, device});
    return (randn(shape, {DType::f64, device}) * spread + mean).to(dtype);
  };
  NormInputs inputs;
  inputs.x = normal(c.shape, c.dtype, c.mean, c.spread);
  inputs.dy = normal(c.shape, c.out_dtype.value_or(c.dtype), 0, 1);
  if (c.residual) {
    inputs.residual = normal(c.shape, *c.residual, 0, c.spread);
    inputs.dsum = normal(c.shape, *c.residual, 0, 1);
  }
  const DType parameter_dtype = c.parameter_dtype.value_or(c.dtype);
  if (c.kind == Kind::weight || (c.weight && c.kind != Kind::l2 && c.kind != Kind::normalize)) {
    // Of either sign, and away from zero, which memory_efficient cannot undo.
    const Tensor draw = normal(c.parameter_shape(), DType::f64, 0, 1);
    inputs.weight = (where(draw > 0, draw + 0.5, draw - 0.5) - c.weight_offset).to(parameter_dtype);
  }
  if (c.bias && (c.kind == Kind::layer || c.kind == Kind::group)) {
    inputs.bias = normal(c.parameter_shape(), parameter_dtype, 0, 1);
  }
  if (c.masked) {
    // Each sample has its own share of padding, which may be none or all of it.
    Shape shape, per_sample;
    for (int axis = 0; axis < c.shape.rank(); ++axis) {
      if (axis == c.channel_axis()) continue;
      shape.push_back(c.shape[axis]);
      per_sample.push_back(axis == 0 ? c.shape[0] : 1);
    }
    // Two statements, because compilers order the operands of one differently.
    const Tensor share = rand(per_sample, {.device = device}) * 1.4 - 0.25;
    inputs.mask = rand(shape, {.device = device}) < share;
  }
  return inputs;
}

AddNormResult apply(const NormCase& c, const NormInputs& in) {
  const RowNormOptions row{c.eps, c.weight_offset, c.out_dtype, c.memory_efficient};
  switch (c.kind) {
    case Kind::layer:
      if (c.residual) return add_layer_norm(in.x, in.residual, c.parameter_shape(), in.weight, in.bias, row);
      return {layer_norm(in.x, c.parameter_shape(), in.weight, in.bias, row)};
    case Kind::rms:
      if (c.residual) return add_rms_norm(in.x, in.residual, c.parameter_shape(), in.weight, row);
      return {rms_norm(in.x, c.parameter_shape(), in.weight, row)};
    case Kind::l2:
      return {l2_norm(in.x, {c.arg, c.eps, c.out_dtype})};
    case Kind::normalize:
      return {normalize(in.x, {c.arg, c.eps, c.out_dtype})};
    case Kind::weight:
      return {weight_norm(in.x, in.weight, {c.arg == kWholeTensor ? std::nullopt : std::optional(c.arg)})};
    case Kind::group:
      break;
  }
  return {group_norm(
      in.x, c.arg, in.weight, in.bias,
      {c.eps.value_or(1e-5), in.mask, c.zero_padding, c.channels_last, c.silu ? Activation::silu : Activation::none})};
}

Root root_of(const NormCase& c, const AddNormResult& result, const NormInputs& inputs) {
  if (!c.residual) return {result.out, inputs.dy};
  const Tensor nothing = empty(0, inputs.x.options());
  const auto send = [dy = c.uses_out ? inputs.dy : Tensor(),
                     dsum = c.uses_sum ? inputs.dsum : Tensor()](const Tensor& /*grad*/) {
    return std::vector{dy, dsum};
  };
  return {record("both", nothing, {result.out, result.sum}, send), nothing};
}

NormOutputs run(const NormCase& c, const NormInputs& given) {
  NormInputs inputs = given.transformed([](const Tensor& tensor) { return tensor.detach(); });
  unsigned bit = 1;
  for (Tensor* leaf : {&inputs.x, &inputs.weight, &inputs.bias, &inputs.residual}) {
    if (leaf->defined()) leaf->set_requires_grad((c.frozen & bit) == 0);
    bit *= 2;
  }
  Tape tape;
  const AddNormResult result = apply(c, inputs);
  if (const Root root = root_of(c, result, inputs); root.output.requires_grad()) tape.backward(root.output, root.grad);
  const auto grad = [](const Tensor& leaf) { return leaf.defined() ? leaf.grad() : leaf; };
  return {result.out, result.sum, grad(inputs.x), grad(inputs.weight), grad(inputs.bias), grad(inputs.residual)};
}

}  // namespace checks
