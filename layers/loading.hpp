#pragma once

#include "layers/flat_module.hpp"

namespace norma::detail {

/// The two halves of Module::load_state_dict. The constructor checks everything, and changes nothing.
class Loading {
 public:
  Loading(std::string_view op, nn::Module& module, const StateDict& state, const nn::LoadOptions& options);
  nn::LoadResult run() &&;

  /// A tensor of the module, and the entry of the state that it takes its values from.
  struct Assignment {
    Tensor target;
    std::string key;
    Tensor source;
  };

 private:
  std::vector<Assignment> assignments_;
  nn::LoadResult result_;
  bool shares_;
};

}  // namespace norma::detail
