#include "cuda/primitives/launch.cuh"

void norma::gpu::scan(Queue& /*queue*/, const Scan& /*job*/) { throw Error("scan: has no kernel"); }
