// Includes the whole public API except for `<norma/format.hpp>` and `<norma/distributed.hpp>`.
//
// Those two need libraries that a program links itself: fmt and `norma::distributed`.
#pragma once

// The engine.
#include <norma/autocast.hpp>
#include <norma/autograd.hpp>
#include <norma/conv.hpp>
#include <norma/create.hpp>
#include <norma/files.hpp>
#include <norma/gradcheck.hpp>
#include <norma/graph.hpp>
#include <norma/kernels.hpp>
#include <norma/norms.hpp>
#include <norma/ops.hpp>
#include <norma/ops/checkpoint.hpp>
#include <norma/ops/create.hpp>
#include <norma/ops/elementwise.hpp>
#include <norma/ops/indexing.hpp>
#include <norma/ops/reductions.hpp>
#include <norma/ops/resize.hpp>
#include <norma/optim.hpp>
#include <norma/paths.hpp>
#include <norma/tensor.hpp>

// The layers.
#include <norma/nn/activations.hpp>
#include <norma/nn/attention.hpp>
#include <norma/nn/batch_norm.hpp>
#include <norma/nn/conv.hpp>
#include <norma/nn/dropout.hpp>
#include <norma/nn/embedding.hpp>
#include <norma/nn/flatten.hpp>
#include <norma/nn/gradcheck.hpp>
#include <norma/nn/group_norm.hpp>
#include <norma/nn/l2_norm.hpp>
#include <norma/nn/layer_norm.hpp>
#include <norma/nn/linear.hpp>
#include <norma/nn/module.hpp>
#include <norma/nn/module_list.hpp>
#include <norma/nn/pool.hpp>
#include <norma/nn/rms_norm.hpp>
#include <norma/nn/sequential.hpp>
#include <norma/nn/training_file.hpp>
#include <norma/nn/weight_norm.hpp>
