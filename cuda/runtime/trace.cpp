#include "core/base/trace.hpp"

#include <nvtx3/nvToolsExt.h>

#include <array>

namespace norma::backend {

Trace::Trace(std::string_view name) {
  std::array<char, 64> text;
  text[name.copy(text.data(), text.size() - 1)] = '\0';
  nvtxRangePushA(text.data());
}

Trace::~Trace() { nvtxRangePop(); }

}  // namespace norma::backend
