#pragma once

#include <norma/export.hpp>
#include <norma/tensor.hpp>
#include <string_view>
#include <vector>

namespace norma::nn {

class Module;

/// A module shows its parts to a Visitor, by the names that they have in a state dict.
/// Norma's own visitors pass over an undefined tensor, and give a child with an empty name no prefix.
class NORMA_API Visitor {
 public:
  virtual ~Visitor() = default;
  virtual void parameter(std::string_view name, Tensor& tensor) = 0;
  virtual void buffer(std::string_view name, Tensor& tensor, bool persistent = true) = 0;  // false: not saved
  virtual void module(std::string_view name, Module& child) = 0;
  /// Says that load_state_dict may find the tensor `name` under `other_name`.
  virtual void alias(std::string_view /*name*/, std::string_view /*other_name*/) {}
};

struct LoadOptions {
  bool strict = true;  // false: missing and unexpected keys are passed over
};

/// Subclasses hold their children as plain members and define operator() with any signature.
/// Modules move and do not copy, so weights are never shared by accident. To tie two weights, assign
/// one handle to the other; ties survive to() and loading.
class NORMA_API Module {
 public:
  Module() = default;
  Module(Module&&) noexcept = default;
  Module& operator=(Module&&) noexcept = default;
  virtual ~Module() = default;

  virtual void visit(Visitor& visitor) = 0;

  [[nodiscard]] std::vector<Tensor> parameters();  // a tied weight comes once
  [[nodiscard]] StateDict named_parameters();      // a tied weight comes under its first name
  [[nodiscard]] StateDict state_dict();            // handles, not copies
  void load_state_dict(const StateDict& state, const LoadOptions& options = {});  // all or nothing
  void to(Device device);  // in place: handles stay valid, and gradients and optimizer state follow
  void to(DType dtype);    // floating-point tensors only
  void train(bool on = true);
  bool training() const { return training_; }
  void zero_grad();

 private:
  bool training_ = true;
};

}  // namespace norma::nn
