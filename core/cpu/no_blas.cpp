// Takes the place of gemm.cpp in the package for PyTorch, which runs only the norms.
#include "core/base/fail.hpp"
#include "core/cpu/kernels.hpp"

void norma::cpu::gemm(const Gemm& /*job*/) { fail("matmul: needs a BLAS, but this build of Norma has none"); }
