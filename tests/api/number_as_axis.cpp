// This has to compile, with a warning.
#include <norma/ops.hpp>

norma::Tensor at_least_half(const norma::Tensor& x) { return max(x, 0.5); }
