// The base of all layers and models.
//
// docs/guide/own-layers.md shows how to write one.
#pragma once

#include <memory>
#include <norma/export.hpp>
#include <norma/tensor.hpp>
#include <string>
#include <string_view>
#include <vector>

namespace norma::nn {

class Module;

/// Chooses tensors by name. Each pattern is the name of a tensor or of a child, in which `*` stands for any text. One
/// that starts with `!` leaves out what it names, and the last that fits decides. So `{"head", "*.lora_*"}` is the head
/// and the adapters, and `{"!*.bias"}` is all but the biases.
using Names = std::vector<std::string>;

/// A module shows its parts to a Visitor, by the names that they have in a state dict, which may have dots. Norma's
/// own visitors skip an undefined tensor.
class NORMA_API Visitor {
 public:
  virtual ~Visitor() = default;
  /// Receives a tensor that is trained.
  virtual void parameter(std::string_view name, Tensor& tensor) = 0;
  /// Receives a tensor that moves with the module but is not trained. It is in the state dict only if `persistent` is
  /// set.
  virtual void buffer(std::string_view name, Tensor& tensor, bool persistent = true) = 0;
  /// Receives a child, whose tensors get the prefix `name` and a dot. An empty name gives them no prefix.
  virtual void module(std::string_view name, Module& child) = 0;
  /// Says that load_state_dict may find the tensor `name` under `other_name`.
  virtual void alias(std::string_view /*name*/, std::string_view /*other_name*/) {}
  /// Says that a state dict may lack the tensor `name`, which then keeps its values.
  virtual void optional(std::string_view /*name*/) {}
  /// Receives a persistent buffer that changes in small steps, such as a running mean. It stays f32 in a 16-bit module.
  virtual void statistic(std::string_view name, Tensor& tensor) { buffer(name, tensor); }
};

/// The options of `Module::load_state_dict`.
struct LoadOptions {
  bool strict = true;  ///< Whether a missing or unexpected key is an error. A wrong shape always is.
  /// Whether a tensor takes its entry's buffer instead of a copy, if the entry is contiguous and has its dtype and
  /// device. Training then changes that entry too, and a Graph that has captured the module must be made anew.
  bool share = false;
  std::string prefix = {};  ///< Is stripped from the keys that start with it, of which there must be one.
  Names skip = {};          ///< Keys that are passed over, and tensors of the module that keep their values.
};

/// What a load that is not strict has passed over.
struct LoadResult {
  std::vector<std::string> missing;     ///< The module's tensors that the state lacks.
  std::vector<std::string> unexpected;  ///< The state's keys that the module lacks, without the prefix.
};

/// The options of `build_module`.
struct BuildOptions {
  DType dtype = DType::f32;  ///< The dtype of the floating-point parameters and buffers.
  Device device = {};        ///< The device of all parameters and buffers.
  bool initialize = true;    ///< If false, random parameters get no values, and throw Error if read before a load.
};

/// A layer or a model. A subclass holds its children as plain members, lists them in `visit`, and defines `operator()`
/// with any signature. Norma's layers start as f32 on the CPU, except in `build_module`. Modules move and do not
/// copy, so weights are never shared by accident. To tie two weights, assign one handle to the other; the tie survives
/// `to` and loading.
class NORMA_API Module {
 public:
  /// Starts in training mode.
  Module() = default;
  Module(Module&&) noexcept = default;
  Module& operator=(Module&&) noexcept = default;
  virtual ~Module() = default;

  /// Shows each of this module's own parameters, buffers and children to `visitor`. The other methods work through it,
  /// and so cover the children too.
  virtual void visit(Visitor& visitor) = 0;

  /// All parameters, in the order in which they are visited. A tied weight comes once.
  [[nodiscard]] std::vector<Tensor> parameters();
  /// The chosen parameters by name. A tied weight is chosen by any of its names, and comes once, under the first.
  /// Throws Error if a pattern other than "*" fits no parameter.
  [[nodiscard]] StateDict named_parameters(const Names& names = {"*"});
  /// Makes the chosen parameters constants, with no gradient. BatchNorm's statistics stop only under `train(false)`.
  void freeze(const Names& names = {"*"});
  /// Makes the chosen parameters require a gradient.
  void unfreeze(const Names& names = {"*"});
  /// The leaves that `loss`, a result of the live tape, depends on and that `visit` does not list, so that they would
  /// be neither trained nor saved. Call it before `backward`.
  [[nodiscard]] std::vector<Tensor> unlisted_leaves(const Tensor& loss);
  /// All parameters and persistent buffers by name, as handles and not copies.
  [[nodiscard]] StateDict state_dict();
  /// Copies the values of `state` into the module's tensors, which keep their dtype and device. If a key or a shape
  /// does not match, it throws Error and changes nothing. A tied weight needs only one of its names. It also throws if
  /// the names of a tied weight have different values, or if a load that is not strict matches no key.
  LoadResult load_state_dict(const StateDict& state, const LoadOptions& options = {});
  /// Moves all tensors to `device` in place. Handles stay valid, and gradients and optimizer state follow.
  void to(Device device);
  /// Converts the floating-point tensors to `dtype` in place, but running statistics to f32 at least. Throws
  /// Error unless `dtype` is floating-point.
  void to(DType dtype);
  /// Switches training mode, which dropout depends on. It has no effect on what a tape records.
  void train(bool on = true);
  /// Whether the module is in training mode.
  bool training() const;
  /// Makes the `grad()` of every parameter undefined.
  void zero_grad();

 private:
  std::shared_ptr<bool> training_ = std::make_shared<bool>(true);  // a Graph may watch it; null after a move
};

}  // namespace norma::nn

namespace norma::detail {
/// Applies the options to the random parameters that this thread makes while it lives.
class NORMA_API BuildScope {
 public:
  explicit BuildScope(const nn::BuildOptions& options);
  ~BuildScope();
  BuildScope(const BuildScope&) = delete;
  BuildScope& operator=(const BuildScope&) = delete;
  /// Converts and moves the model's other tensors.
  static void finish(nn::Module& model);

 private:
  nn::BuildOptions outer_;
  bool outer_reads_unloaded_;
};
}  // namespace norma::detail

namespace norma {

/// Returns the module that `make` returns, on a device and in a dtype, as in
/// `build_module({DType::bf16, device}, [] { return nn::Linear(8, 4); })`. The random parameters are made there
/// directly, and all other tensors are moved as by `Module::to`. A seed gives the values that it gives without this
/// function.
template <class Make>
[[nodiscard]] auto build_module(const nn::BuildOptions& options, Make make) {
  const detail::BuildScope scope(options);
  auto model = make();
  detail::BuildScope::finish(model);
  return model;
}

/// A parameter for your own layer, uniform in ±`bound`. It requires a gradient, takes the CPU's random numbers, and is
/// f32 on the CPU unless `build_module` says otherwise.
[[nodiscard]] NORMA_API Tensor uniform_parameter(const Shape& shape, double bound);

/// A parameter like that of `uniform_parameter`, but normal with mean 0 and the given standard deviation.
[[nodiscard]] NORMA_API Tensor normal_parameter(const Shape& shape, double deviation = 1);

}  // namespace norma
