#include "core/ops/autocast.hpp"

#include <norma/autocast.hpp>

#include "core/autograd/scopes.hpp"
#include "core/tensor/tensor_impl.hpp"

namespace norma {

Autocast::Autocast(DType dtype) {
  detail::require_floating_dtype("Autocast", dtype);
  detail::enter({.owner = this, .autocast = dtype});
}

Autocast::~Autocast() { detail::leave(this, /*is_autocast=*/true); }

DType detail::product_dtype(DType natural) {
  return natural == DType::f64 ? natural : scope_state().autocast.value_or(natural);
}

DType detail::loss_dtype(DType natural) { return scope_state().autocast ? backend::wide_dtype(natural) : natural; }

}  // namespace norma
