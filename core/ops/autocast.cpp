#include "core/ops/autocast.hpp"

#include <norma/autocast.hpp>
#include <vector>

#include "core/tensor/tensor_impl.hpp"

namespace norma {
namespace {

struct AutocastScope {
  const Autocast* owner;
  DType dtype;
};
thread_local std::vector<AutocastScope> autocast_scopes;

}  // namespace

Autocast::Autocast(DType dtype) {
  if (!is_floating(dtype)) fail("Autocast: got dtype {}, but needs f64, f32, f16 or bf16", dtype);
  autocast_scopes.push_back({this, dtype});
}

// Guards on the heap need not end in the reverse order of their starts.
Autocast::~Autocast() {
  std::erase_if(autocast_scopes, [&](const AutocastScope& scope) { return scope.owner == this; });
}

DType detail::product_dtype(DType natural) {
  return autocast_scopes.empty() || natural == DType::f64 ? natural : autocast_scopes.back().dtype;
}

DType detail::loss_dtype(DType natural) { return autocast_scopes.empty() ? natural : backend::wide_dtype(natural); }

}  // namespace norma
