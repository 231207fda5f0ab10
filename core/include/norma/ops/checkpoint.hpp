// Activation checkpoints, which trade memory for a second forward pass.
#pragma once

#include <concepts>
#include <functional>
#include <memory>
#include <norma/autograd.hpp>
#include <optional>
#include <tuple>

namespace norma {

namespace nn {
class Module;
}  // namespace nn

namespace detail {
NORMA_API void run_checkpointed(const std::function<void()>& first, std::function<void()> again,
                                const std::vector<Tensor>& inputs);
}  // namespace detail

namespace ops {
/// Returns `function(x, more...)`, and keeps none of the activations inside it. The backward pass runs it again, with
/// the same random numbers and Autocast, and so reaches every tensor that it uses. A layer is kept by reference and any
/// other function as a copy. Backward throws Error if the second run would compute other values than the first. What
/// the function writes to older tensors, such as running statistics, is written once. Checkpoints nest.
template <class Function, std::same_as<Tensor>... More>
[[nodiscard]] auto checkpoint(Function&& function, const Tensor& x, const More&... more) {
  constexpr bool kIsLayer = std::is_convertible_v<std::remove_reference_t<Function>*, const nn::Module*>;
  using Kept = std::tuple<std::conditional_t<kIsLayer, Function, std::decay_t<Function>>>;
  const auto call = [kept = std::make_shared<Kept>(std::forward<Function>(function)), x, more...] {
    return std::get<0>(*kept)(x, more...);
  };
  std::optional<decltype(call())> result;
  detail::run_checkpointed([&] { result.emplace(call()); }, [call] { (void)call(); }, {x, more...});
  return std::move(result).value();
}
}  // namespace ops

}  // namespace norma
