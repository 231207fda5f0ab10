#include "cuda/primitives/launch.cuh"

void norma::gpu::dropout(Queue& /*queue*/, const Dropout& /*job*/) { throw Error("dropout: has no kernel"); }
