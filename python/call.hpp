// A norm's call as PyTorch's values. One list of arguments serves the operators and the calls from Python.
#pragma once

#include <ATen/core/function_schema.h>
#include <ATen/core/ivalue.h>

#include <array>
#include <norma/error.hpp>
#include <vector>

#include "core/norm/call.hpp"

namespace norma::pytorch {

using detail::Role;

/// `kind` is a function's name. `sizes` is the normalized shape, or [groups]. The tensors are in the order of Role.
inline constexpr const char* kArguments =
    "str kind, SymInt[] sizes, float? eps, Tensor x, Tensor? residual=None, Tensor? weight=None, Tensor? bias=None, "
    "Tensor? scale=None, Tensor? shift=None, Tensor? branch_scale=None, Tensor? gate=None, Tensor? padding_mask=None, "
    "Tensor? cos=None, Tensor? sin=None, ScalarType? out_dtype=None, str? activation=None, float weight_offset=0., "
    "bool memory_efficient=False, bool gate_first=False, bool round_before_weight=False, int? dim=None, "
    "bool zero_padding=False";
/// A BatchNorm's state follows them in a call from Python. The operators change nothing in place, so they lack it.
inline constexpr const char* kState =
    "Tensor? running_mean=None, Tensor? running_var=None, Tensor? counter=None, float momentum=0.";

struct Call {
  enum : int { kind, sizes, eps, first_tensor, out_dtype = first_tensor + Role::kSaved, activation, weight_offset };
  enum : int { memory_efficient = weight_offset + 1, gate_first, round_before_weight, dim, zero_padding };
  enum : int { running_mean = zero_padding + 1, running_var, counter, momentum };
  static constexpr int kOfOperator = running_mean, kCount = momentum + 1;

  std::array<c10::IValue, kCount> values;

  const c10::IValue& operator[](int index) const { return values[index]; }
  static int index_of(int role) {
    return role + (role < Role::kSaved ? int{first_tensor} : running_mean - Role::kSaved);
  }
  c10::IValue& input(int role) { return values[index_of(role)]; }
  const c10::IValue& input(int role) const { return values[index_of(role)]; }
  /// The sizes are a list, or a tuple in a call that was saved.
  c10::ArrayRef<c10::IValue> each_size() const {
    return values[sizes].isTuple() ? values[sizes].toTupleRef().elements().asArrayRef() : values[sizes].toListRef();
  }
  bool has(int role) const { return !input(role).isNone(); }
};

/// The arguments are not those of a norm. Nothing has run.
struct Refusal : Error {
  using Error::Error;
};

/// What a backward pass takes beside its call, in which `source` stands for any x or residual that was not saved.
struct Backward {
  at::Tensor dy, dsum, source, stats;  // the source is x, the sum, or y under memory_efficient
  at::ScalarType x_dtype, sum_dtype;
  int64_t needs;  // a bit for each Role whose gradient is wanted
};
inline constexpr const char* kBackward =
    "Tensor dy, Tensor? dsum, Tensor source, Tensor stats, ScalarType x_dtype, ScalarType sum_dtype, int needs";

using Tensors = std::vector<at::Tensor>;

/// Returns y, the sum if there is a residual, and the statistics.
Tensors forward(const Call& call);
/// Returns the gradients that are wanted. Only with a branch_scale do x and a residual each have their own.
Tensors backward(const Backward& given, const Call& call);
/// Returns y and any sum, with their gradient. It goes through the operators unless `is_direct`.
Tensors differentiable(Call&& call, bool is_direct);
/// The arguments with their names and defaults.
const std::vector<c10::Argument>& arguments();

}  // namespace norma::pytorch
