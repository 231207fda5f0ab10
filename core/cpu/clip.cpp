#include "core/base/fail.hpp"
#include "core/cpu/kernels.hpp"

void norma::cpu::clip(const Clip& /*job*/) { fail("clip: has no kernel"); }
