// One call of one norm, described by plain values, so that a table or a random draw can make it.
#pragma once

#include <norma/norma.hpp>

namespace checks {

using namespace norma;
using std::int64_t;

enum class Kind { layer, rms, l2, normalize, weight, group };
inline constexpr int kWholeTensor = 100;  // as WeightNorm's axis

struct NormCase {
  Kind kind = Kind::layer;
  Shape shape;
  /// How many axes LayerNorm and RMSNorm take; the axis of L2Norm and WeightNorm; GroupNorm's groups.
  int arg = 1;
  DType dtype = DType::f32;
  std::optional<DType> parameter_dtype = {}, out_dtype = {};
  std::optional<DType> residual = {};  // makes it the fused form
  std::optional<double> eps = {};
  bool weight = true, bias = true;  // where the norm has one
  double weight_offset = 0;
  bool memory_efficient = false;
  bool channels_last = false, silu = false, masked = false, zero_padding = false;

  /// A bit for each of x, weight, bias and residual that needs no gradient.
  unsigned frozen = 0;
  bool uses_out = true, uses_sum = true;  // which results of the fused form carry a gradient
  double mean = 0, spread = 1;            // of x

  int channel_axis() const { return channels_last ? shape.rank() - 1 : 1; }
  Shape parameter_shape() const;
  /// Whether each index of the first axis is a problem of its own, with the same parameters.
  bool has_samples() const;
  std::string text() const;
};

struct NormInputs {
  Tensor x, weight, bias, residual, mask;
  Tensor dy, dsum;

  /// Those of `change` applied to each defined tensor.
  NormInputs transformed(const std::function<Tensor(const Tensor&)>& change) const;
};

struct NormOutputs {
  Tensor y, sum;
  Tensor dx, dweight, dbias, dresidual;

  std::vector<Tensor> all() const { return {y, sum, dx, dweight, dbias, dresidual}; }
};

/// Draws from the device's random state.
NormInputs draw_inputs(const NormCase& c, Device device);
AddNormResult apply(const NormCase& c, const NormInputs& inputs);
/// Forward and backward.
NormOutputs run(const NormCase& c, const NormInputs& inputs);
/// The arguments for Tape::backward that send dy and dsum back through the results that the case uses.
struct Root {
  Tensor output, grad;
};
Root root_of(const NormCase& c, const AddNormResult& result, const NormInputs& inputs);

}  // namespace checks
