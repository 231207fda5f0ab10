// What the fragments of the manual take for granted. They are compiled and never linked.
#pragma once

#include <iostream>
#include <norma/norma.hpp>

using namespace norma;

struct Batch {
  Tensor x, labels;
};

extern Device device;
extern nn::Sequential model;
extern optim::AdamW optimizer;
extern std::vector<Batch> batches;
extern Tensor x, y, dx, dy, weight, dweight, stats, workspace;
extern std::int64_t rows, width;
extern void *x_data, *stream;
