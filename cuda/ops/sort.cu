#include "cuda/primitives/launch.cuh"

void norma::gpu::sort(Queue& /*queue*/, const Sort& /*job*/) { throw Error("sort: has no kernel"); }
