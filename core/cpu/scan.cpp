#include "core/base/fail.hpp"
#include "core/cpu/kernels.hpp"

void norma::cpu::scan(const Scan& /*job*/) { fail("scan: has no kernel"); }
