#pragma once

#include <functional>

#include "layers/flat_module.hpp"

namespace norma::detail {

/// Module::load_state_dict. It checks everything, then calls `after_checks`, and only then changes the module.
nn::LoadResult load_module(std::string_view op, nn::Module& module, const StateDict& state,
                           const nn::LoadOptions& options, const std::function<void()>& after_checks = {});

}  // namespace norma::detail
