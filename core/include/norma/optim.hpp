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

struct ParamGroup {
  StateDict parameters = {};
  double lr_scale = 1;
  std::optional<double> weight_decay = {};
};

/// State is kept by parameter name where there is one. A parameter with no gradient is skipped.
class NORMA_API Optimizer {
 public:
  virtual ~Optimizer() = default;
  // A copy would share the state tensors.
  Optimizer(const Optimizer&) = delete;
  Optimizer& operator=(const Optimizer&) = delete;
  Optimizer(Optimizer&&) noexcept = default;
  Optimizer& operator=(Optimizer&&) noexcept = default;

  virtual void step() = 0;
  void zero_grad();
  double lr() const { return lr_; }
  void set_lr(double lr);
  /// "lr", and "<parameter>.<slot>" for each parameter that has taken a step. Handles, not copies.
  [[nodiscard]] StateDict state_dict() const;
  /// All or nothing.
  void load_state_dict(const StateDict& state);

 protected:
  Optimizer() : Optimizer("Optimizer", {}, 0, 0, {}) {}
  /// `moments` names the tensors that the rule keeps for each parameter, beside its "step".
  Optimizer(const char* name, std::vector<ParamGroup> groups, double lr, double weight_decay,
            std::vector<std::string> moments);
  void apply(const backend::UpdateRule& rule);

 private:
  struct Entry {
    std::string name;
    Tensor parameter;
    double lr_scale, weight_decay;
    std::vector<Tensor> state;  // one per slot; empty before the first step
  };
  void place_state(Entry& entry) const;
  const Tensor& lr_on(Device device);

  const char* name_;
  std::vector<std::string> slots_;
  std::vector<Entry> entries_;
  double lr_ = 0;
  std::vector<Tensor> device_lrs_;  // the kernels read the rate from memory, so a captured step sees set_lr
};

struct SGDConfig {
  double lr = 1e-3, momentum = 0, weight_decay = 0;
  bool nesterov = false;
};

struct NORMA_API SGD : Optimizer {
  explicit SGD(nn::Module& model, const SGDConfig& config = {});
  explicit SGD(std::vector<Tensor> parameters, const SGDConfig& config = {});
  explicit SGD(std::vector<ParamGroup> groups, const SGDConfig& config = {});
  void step() override;

 private:
  SGDConfig config_;
};

struct AdamWConfig {
  double lr = 1e-3, beta1 = 0.9, beta2 = 0.999, eps = 1e-8, weight_decay = 1e-2;
};

struct NORMA_API AdamW : Optimizer {
  explicit AdamW(nn::Module& model, const AdamWConfig& config = {});
  explicit AdamW(std::vector<Tensor> parameters, const AdamWConfig& config = {});
  explicit AdamW(std::vector<ParamGroup> groups, const AdamWConfig& config = {});
  void step() override;

 private:
  AdamWConfig config_;
};

/// Scales the gradients so that their joint norm is at most `max_norm`, with no wait for the device.
/// Returns the norm before clipping. It is called for its effect, so the result may be dropped.
NORMA_API Tensor clip_grad_norm(const std::vector<Tensor>& parameters, double max_norm);

}  // namespace optim
}  // namespace norma
