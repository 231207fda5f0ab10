// Optimizers, gradient clipping, a schedule for the learning rate, and an average of weights.
#pragma once

#include <cstdint>
#include <functional>
#include <norma/export.hpp>
#include <norma/tensor.hpp>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

namespace norma {

namespace backend {
struct UpdateRule;
}  // namespace backend

namespace nn {
class Module;
}  // namespace nn

namespace optim {

/// Parameters by name. Those of a list are named "0", "1", ...
struct NamedParameters : StateDict {
  using StateDict::StateDict;
  /// Takes the result of `named_parameters`.
  NamedParameters(StateDict named) : StateDict(std::move(named)) {}
  /// Takes the result of `parameters`.
  NamedParameters(const std::vector<Tensor>& list) {
    for (const Tensor& parameter : list) emplace(std::to_string(size()), parameter);
  }
  /// Takes a list in braces.
  NamedParameters(std::initializer_list<Tensor> list) : NamedParameters(std::vector(list)) {}
};

/// Parameters that share a learning rate and a weight decay. In the optimizer's state, a name that an earlier group has
/// too gets this group's index in front, as in "1.bias".
struct ParamGroup {
  NamedParameters parameters = {};          ///< No tensor may be in two groups.
  double lr_scale = 1;                      ///< Multiplies the optimizer's learning rate.
  std::optional<double> weight_decay = {};  ///< Replaces the optimizer's weight decay.
};

/// One parameter's part in a step of your own optimizer. The rule assigns the new values to `value` and `moments`. All
/// tensors are on the parameter's device, and are f64 for an f64 parameter and f32 for any other.
struct ParamUpdate {
  const std::string name;       ///< The parameter's name in the state.
  Tensor value;                 ///< The parameter, or the master copy of a 16-bit one.
  const Tensor grad;            ///< Its gradient.
  std::vector<Tensor> moments;  ///< In the order in which the constructor has named them. They start at 0.
  const Tensor step;            ///< A scalar with the number of this step, which starts at 1 for each parameter.
  const Tensor lr;              ///< A scalar with the learning rate times the group's `lr_scale`.
  const double weight_decay;    ///< That of the parameter's group, or else the optimizer's.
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

  /// Updates each parameter in place from its `grad()`, and skips those that have none. It throws Error, and changes
  /// nothing, if one can never get a gradient, unless `set_requires_grad(false)` has frozen it.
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
  /// changes nothing. Only `NAME.master` is optional, and the keys of a parameter that has taken no step in this
  /// optimizer may be absent as a whole.
  void load_state_dict(const StateDict& state);

 protected:
  /// An optimizer with no parameters, for a subclass that keeps its own and does its own `step`.
  Optimizer() : Optimizer("Optimizer", {}, 0, 0, {}) {}
  /// Takes the parameters of `groups`. `name` appears in error messages, and must outlive the optimizer. `moments`
  /// names the tensors that are kept for each parameter, beside its count of steps. They have their parameter's
  /// shape, unless `moment_shape` gives another, as for Adafactor's sums of rows.
  Optimizer(const char* name, std::vector<ParamGroup> groups, double lr, double weight_decay,
            std::vector<std::string> moments,
            std::function<Shape(std::string_view moment, const Tensor& parameter)> moment_shape = {});
  /// Takes one step with your own rule. It calls `rule` for each parameter that has a gradient, with recording paused
  /// and no Autocast, and stores the results in place, so it works in a Graph. Throws Error if a result has another
  /// shape than before.
  void update_each_parameter(const std::function<void(ParamUpdate&)>& rule);
  /// All parameters by name, for a step that needs them together, such as for the norm of all gradients.
  [[nodiscard]] StateDict optimized_parameters() const;
  /// Takes one step with one of the library's own rules, whose type is not public.
  void apply(const backend::UpdateRule& rule);

 private:
  friend class WeightAverage;
  struct Entry {
    std::string name;
    Tensor parameter;
    double lr_scale, weight_decay;
    std::vector<Tensor> state;  // one per slot; empty before the first step
  };
  Shape slot_shape(std::size_t slot, const Tensor& parameter) const;
  bool needs_master(const Tensor& parameter) const;
  void check_parameters() const;
  void place_state(Entry& entry) const;
  const Tensor& lr_on(Device device);

  const char* name_;
  std::vector<std::string> slots_;
  std::vector<Entry> entries_;
  double lr_ = 0;
  std::vector<Tensor> device_lrs_;  // the kernels read the rate from memory, so a captured step sees set_lr
  std::function<Shape(std::string_view, const Tensor&)> moment_shape_;
  bool trains_ = true;  // an average reads no gradient and writes no parameter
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
  explicit SGD(const std::vector<Tensor>& parameters, const SGDConfig& config = {});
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
  explicit AdamW(const std::vector<Tensor>& parameters, const AdamWConfig& config = {});
  /// Optimises groups that each have their own learning rate and weight decay.
  explicit AdamW(std::vector<ParamGroup> groups, const AdamWConfig& config = {});
  /// Subtracts lr·(weight_decay·p + m / (sqrt(v) + eps)) from each parameter p, where m and v are the bias-corrected
  /// running means of the gradient and of its square.
  void step() override;

 private:
  AdamWConfig config_;
};

/// Scales the gradients of `parameters`, which are on one device, so that their joint L2 norm is at most `max_norm`. It
/// does not wait for the device. It returns the norm before clipping, which the caller may ignore. A handle that you
/// have kept to a gradient keeps the old values.
NORMA_API Tensor clip_grad_norm(const std::vector<Tensor>& parameters, double max_norm);

/// A learning rate that rises in a straight line from 0, and then falls along half a period of a cosine. Use it as
/// `optimizer.set_lr(schedule(step))`.
struct NORMA_API CosineSchedule {
  double peak_lr = 1e-3;          ///< The rate at the end of the warm-up.
  std::int64_t warmup_steps = 0;  ///< The steps of the rise.
  std::int64_t total_steps = 0;   ///< The steps of the rise and the fall together.
  double final_lr = 0;            ///< The rate from step `total_steps` on.

  /// The rate for `step`, which counts from 0. Throws Error if that is negative, if `total_steps` is below 1, or unless
  /// `warmup_steps` is between 0 and `total_steps`.
  double operator()(std::int64_t step) const;
};

/// An exponential moving average of a model's weights. It is kept on their device, in f64 for f64 weights and in f32
/// for all others. It can be moved but not copied.
class NORMA_API WeightAverage : private Optimizer {
 public:
  /// Averages the floating-point tensors in the `state_dict()` of `model`, which include its persistent buffers.
  explicit WeightAverage(nn::Module& model, double decay = 0.999);
  /// Averages the floating-point ones of `tensors`.
  explicit WeightAverage(StateDict tensors, double decay = 0.999);
  /// Moves the average by (1 − decay)·(weights − average), and works in a Graph. The first step copies the weights.
  void step() override;
  /// Sets the decay, for a step that a Graph has captured too. Throws Error unless it is in [0, 1].
  void set_decay(double decay);
  /// Handles to the averages, under the model's names, for `Module::load_state_dict` or a file. Tensors that have no
  /// average, such as integers, are the model's own.
  [[nodiscard]] StateDict weights() const;
  /// Returns what a resumed run needs: 1 − decay as `lr`, and each tensor's `NAME.step` and `NAME.average`.
  [[nodiscard]] StateDict state_dict() const { return Optimizer::state_dict(); }
  /// Copies in what `state_dict` returned, as an optimizer does.
  void load_state_dict(const StateDict& state) { Optimizer::load_state_dict(state); }

 private:
  StateDict tensors_;
};

}  // namespace optim
}  // namespace norma
