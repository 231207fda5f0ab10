#include "core/base/fail.hpp"
#include "core/cpu/kernels.hpp"

void norma::cpu::dropout(const Dropout& /*job*/) { fail("dropout: has no kernel"); }
