// Optimizers and gradient clipping.
#pragma once

#include <norma/export.hpp>
#include <norma/tensor.hpp>
#include <optional>
#include <string>
#include <vector>

namespace norma {

namespace backend {
struct UpdateRule;
}  // namespace backend

namespace nn {
class Module;
}  // namespace nn

namespace optim {

/// Parameters that share a learning rate and a weight decay.
struct ParamGroup {
  StateDict parameters = {};                ///< By name. No name or tensor may be in two groups.
  double lr_scale = 1;                      ///< Multiplies the optimizer's learning rate.
  std::optional<double> weight_decay = {};  ///< Replaces the optimizer's weight decay.
};

/// The base of the optimizers. It keeps each parameter's state under that parameter's name, on its device. The moments
/// of a 16-bit parameter are f32, and so is a master copy of its values, in which small steps add up. An optimizer can
/// be moved but not copied.
class NORMA_API Optimizer {
 public:
  virtual ~Optimizer() = default;
  // A copy would share the state tensors.
  Optimizer(const Optimizer&) = delete;
  Optimizer& operator=(const Optimizer&) = delete;
  Optimizer(Optimizer&&) noexcept = default;
  Optimizer& operator=(Optimizer&&) noexcept = default;

  /// Updates each parameter in place from its `grad()`, and skips those that have none. SGD and AdamW warn of one that
  /// can never get a gradient, unless `set_requires_grad(false)` has frozen it.
  virtual void step() = 0;
  /// Makes the `grad()` of every parameter undefined.
  void zero_grad();
  /// The current learning rate.
  double lr() const { return lr_; }
  /// Sets the learning rate, for a step that a Graph has captured too. Throws Error if it is negative or not finite.
  void set_lr(double lr);
  /// Returns `lr`, and for each parameter that has taken a step, `NAME.step` and its moments, such as `NAME.exp_avg`.
  /// A 16-bit parameter also has `NAME.master`. The parameters' entries are handles to the live state and not copies.
  [[nodiscard]] StateDict state_dict() const;
  /// Copies in what `state_dict` returned. If a key is missing or unexpected, or a shape is wrong, it throws Error and
  /// changes nothing. Only `NAME.master` is optional.
  void load_state_dict(const StateDict& state);

 protected:
  /// An optimizer with no parameters, for a subclass that keeps its own and does its own `step`.
  Optimizer() : Optimizer("Optimizer", {}, 0, 0, {}) {}
  /// Takes the parameters of `groups`. `name` appears in error messages, and must outlive the optimizer. `moments`
  /// names the tensors that are kept for each parameter, beside its count of steps.
  Optimizer(const char* name, std::vector<ParamGroup> groups, double lr, double weight_decay,
            std::vector<std::string> moments);
  /// Takes one step with one of the library's own rules, whose type is not public.
  void apply(const backend::UpdateRule& rule);

 private:
  struct Entry {
    std::string name;
    Tensor parameter;
    double lr_scale, weight_decay;
    std::vector<Tensor> state;  // one per slot; empty before the first step
  };
  void check_parameters() const;
  void place_state(Entry& entry) const;
  const Tensor& lr_on(Device device);

  const char* name_;
  std::vector<std::string> slots_;
  std::vector<Entry> entries_;
  double lr_ = 0;
  std::vector<Tensor> device_lrs_;  // the kernels read the rate from memory, so a captured step sees set_lr
};

/// The options of SGD. Its numbers must be finite and not negative.
struct SGDConfig {
  double lr = 1e-3;         ///< The learning rate.
  double momentum = 0;      ///< The factor by which the momentum buffer decays in each step.
  double weight_decay = 0;  ///< Adds this multiple of the parameter to its gradient.
  bool nesterov = false;    ///< Uses Nesterov's momentum, which needs a `momentum` above 0.
};

/// Stochastic gradient descent, with PyTorch's formula and state names.
struct NORMA_API SGD : Optimizer {
  /// Optimises the `named_parameters()` of `model`.
  explicit SGD(nn::Module& model, const SGDConfig& config = {});
  /// Optimises `parameters`, which are named "0", "1", ... in the state.
  explicit SGD(std::vector<Tensor> parameters, const SGDConfig& config = {});
  /// Optimises groups that each have their own learning rate and weight decay.
  explicit SGD(std::vector<ParamGroup> groups, const SGDConfig& config = {});
  /// With d = grad + weight_decay·p and m = momentum·m + d, it subtracts lr·m from each parameter p. With `nesterov`,
  /// it subtracts lr·(d + momentum·m).
  void step() override;

 private:
  SGDConfig config_;
};

/// The options of AdamW. None may be negative, and the betas are below 1.
struct AdamWConfig {
  double lr = 1e-3;            ///< The learning rate.
  double beta1 = 0.9;          ///< The decay of the running mean of the gradient.
  double beta2 = 0.999;        ///< The decay of the running mean of the gradient's square.
  double eps = 1e-8;           ///< A constant that is added to the denominator, outside the square root.
  double weight_decay = 1e-2;  ///< Each step shrinks a parameter by lr times this share.
};

/// Adam with decoupled weight decay, with PyTorch's formula and state names.
struct NORMA_API AdamW : Optimizer {
  /// Optimises the `named_parameters()` of `model`.
  explicit AdamW(nn::Module& model, const AdamWConfig& config = {});
  /// Optimises `parameters`, which are named "0", "1", ... in the state.
  explicit AdamW(std::vector<Tensor> parameters, const AdamWConfig& config = {});
  /// Optimises groups that each have their own learning rate and weight decay.
  explicit AdamW(std::vector<ParamGroup> groups, const AdamWConfig& config = {});
  /// Subtracts lr·(weight_decay·p + m / (sqrt(v) + eps)) from each parameter p, where m and v are the bias-corrected
  /// running means of the gradient and of its square.
  void step() override;

 private:
  AdamWConfig config_;
};

/// Scales the gradients of `parameters`, which are on one device, so that their joint L2 norm is at most `max_norm`. It
/// does not wait for the device. It returns the norm before clipping, which the caller may ignore.
NORMA_API Tensor clip_grad_norm(const std::vector<Tensor>& parameters, double max_norm);

}  // namespace optim
}  // namespace norma
