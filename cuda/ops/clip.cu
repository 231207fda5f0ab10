#include "cuda/primitives/launch.cuh"

void norma::gpu::clip(Queue& /*queue*/, const Clip& /*job*/) { throw Error("clip: has no kernel"); }
