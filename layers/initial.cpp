// Random initial values, and the scope of build_module that says where they go.
#include "layers/initial.hpp"

#include <utility>

#include "core/tensor/map.hpp"
#include "core/tensor/random.hpp"
#include "core/tensor/unloaded.hpp"
#include "layers/flat_module.hpp"

namespace norma {
namespace {

constinit thread_local nn::BuildOptions build_options;

/// scale·r − shift, where r is the CPU's next draw in f32. So a seed gives one model on every device and in every
/// dtype, and the random numbers that follow do not depend on how it was built.
Tensor random_parameter(backend::Sequence sequence, const Shape& shape, double scale, double shift) {
  const Device device = build_options.device;
  Tensor parameter = empty(shape, {build_options.dtype, device}).set_requires_grad();
  if (parameter.numel() == 0) return parameter;
  const Tensor draw = detail::take_cpu_draw();
  if (!build_options.initialize) return detail::mark_unloaded(parameter), parameter;

  const Tensor state = draw.to(device);
  const Tensor values = parameter.dtype() == DType::f32 ? parameter : empty(shape, {DType::f32, device});
  backend::backend_of(device).generate(
      {sequence, values.numel(), detail::array_of(values), detail::array_of(state).as<backend::RandomState>()});
  detail::map_into(values.impl(), detail::MapOp::multiply, DType::f32, {values, scale});
  detail::map_into(parameter.impl(), detail::MapOp::subtract, DType::f32, {values, shift});
  return parameter;
}

}  // namespace

detail::BuildScope::BuildScope(const nn::BuildOptions& options) {
  require_floating_dtype("build_module", options.dtype);
  outer_ = std::exchange(build_options, options);
  outer_reads_unloaded_ = std::exchange(unloaded_reads(), {.are_allowed = true}).are_allowed;
}

detail::BuildScope::~BuildScope() {
  build_options = outer_;
  unloaded_reads() = {.are_allowed = outer_reads_unloaded_};
}

void detail::BuildScope::finish(nn::Module& model) {
  model.to(build_options.dtype);
  model.to(build_options.device);
  for (const auto& entry : FlatModule(model).entries) {
    const auto& unloaded = entry.tensor.impl().storage->unloaded;
    if (unloaded && !entry.repeats) unloaded->name = fmt::format("{:?}", entry.name);
  }
}

Tensor uniform_parameter(const Shape& shape, double bound) {
  detail::checked_non_negative("uniform_parameter", "the bound", bound);
  return random_parameter(backend::Sequence::uniform, shape, 2 * bound, bound);
}

Tensor normal_parameter(const Shape& shape, double deviation) {
  detail::checked_non_negative("normal_parameter", "the deviation", deviation);
  return random_parameter(backend::Sequence::normal, shape, deviation, 0);
}

}  // namespace norma
