#include "core/base/fail.hpp"
#include "core/cpu/kernels.hpp"

void norma::cpu::sort(const Sort& /*job*/) { fail("sort: has no kernel"); }
