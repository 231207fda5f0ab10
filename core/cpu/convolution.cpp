#include "core/cpu/kernels.hpp"

bool norma::cpu::convolve(const Convolution& /*job*/) { return false; }
bool norma::cpu::pool(const Windows& /*job*/) { return false; }
