#include "tests/bench/explain.hpp"

#include <ostream>

#include "core/norm/describe.hpp"
#include "tests/bench/print_plan.hpp"

namespace bench {
namespace {

using namespace checks;

/// A tensor of any size that has one element in memory.
Tensor stand_in(const Shape& shape, DType dtype) { return empty({}, {dtype}).expand(shape); }

/// The case as the library's own functions state it.
detail::NormCall describe(const NormCase& c) {
  const Tensor x = stand_in(c.shape, c.dtype);
  if (c.kind == Kind::l2) return detail::describe_l2_norm("l2_norm", backend::Divisor::length, x, {c.arg});
  const Tensor weight = c.weight ? stand_in(c.parameter_shape(), c.dtype) : Tensor();
  if (c.kind == Kind::weight) {
    return detail::describe_weight_norm("weight_norm", x, weight,
                                        {c.arg == kWholeTensor ? std::nullopt : std::optional(c.arg)});
  }
  if (c.kind == Kind::group) {
    detail::NormCall call = detail::describe_group_norm(
        "group_norm", {x, weight}, c.arg,
        {.channels_last = c.channels_last, .activation = c.silu ? Activation::silu : Activation::none});
    if (c.masked) call.in[detail::Role::padding_mask] = stand_in(1, DType::boolean);
    return call;
  }
  return detail::describe_row_norm("row norm", c.kind == Kind::layer ? backend::Centre::mean : backend::Centre::zero,
                                   {.x = x, .weight = weight}, c.parameter_shape(), {.out_dtype = c.out_dtype});
}

}  // namespace

void explain(std::ostream& out, const Case& c, const gpu::DeviceProperties& device) {
  const detail::NormCall call = describe(c.norm);
  backend::Norm norm = detail::plan_norm(call, c.norm.dtype);
  // The planners ask whether there is a mask, and never read it.
  if (c.norm.masked) norm.padding = static_cast<const std::uint8_t*>(call.in[detail::Role::padding_mask].data_ptr());
  out << c.key << (c.options.empty() ? "" : ",") << c.options << '\n';
  for (const bool backward : {false, true}) {
    const gpu::Pass pass{.backward = backward,
                         .saves = backward && c.norm.memory_efficient ? gpu::Saves::output : gpu::Saves::input,
                         .has_parameters = call.in[detail::Role::weight].defined(),
                         .input_count = (backward ? 2 : 1) + (c.norm.residual ? 1 : 0),
                         .tensors_moved = c.norm.residual ? 4 : 3};
    out << (backward ? "  backward: " : "  forward: ");
    norm.channels_last ? out << gpu::plan_columns({norm, pass, device}) : out << gpu::plan_rows({norm, pass, device});
  }
}

}  // namespace bench
