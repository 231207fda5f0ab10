// Puts each free function of the namespace `norma` into `norma::ops` too, so that `ops::` reaches every operation.
//
// New functions go into `norma::ops` alone. In `norma`, they would clash with the functions of the same names in a
// program that says `using namespace norma;`.
#pragma once

#include <norma/autograd.hpp>
#include <norma/conv.hpp>
#include <norma/create.hpp>
#include <norma/files.hpp>
#include <norma/nn/gradcheck.hpp>
#include <norma/norms.hpp>
#include <norma/ops.hpp>

// NOLINTBEGIN(misc-unused-using-decls)
namespace norma::ops {

// Element-wise operations.
using norma::operator+, norma::operator-, norma::operator*, norma::operator/, norma::operator<, norma::operator<=,
    norma::operator>, norma::operator>=, norma::eq, norma::ne, norma::where, norma::exp, norma::log, norma::sqrt,
    norma::abs, norma::sin, norma::cos, norma::pow, norma::tanh, norma::sigmoid, norma::relu, norma::silu, norma::gelu,
    norma::gelu_tanh, norma::dropout;

// Indexing, reductions, products and losses.
using norma::index_select, norma::embedding, norma::cat, norma::sum, norma::mean, norma::max, norma::argmax,
    norma::matmul, norma::linear, norma::softmax, norma::log_softmax, norma::scaled_dot_product_attention,
    norma::cross_entropy, norma::mse_loss;

// Convolutions, pooling and norms.
using norma::conv1d, norma::conv2d, norma::max_pool1d, norma::max_pool2d, norma::avg_pool1d, norma::avg_pool2d,
    norma::layer_norm, norma::rms_norm, norma::add_layer_norm, norma::add_rms_norm, norma::l2_norm, norma::normalize,
    norma::weight_norm, norma::group_norm;

// New tensors and random numbers.
using norma::tensor, norma::from_vector, norma::from_blob, norma::empty, norma::zeros, norma::ones, norma::full,
    norma::arange, norma::manual_seed, norma::rand, norma::randn, norma::randperm, norma::rng_state,
    norma::set_rng_state;

// Gradients, files, devices and dtypes.
using norma::save, norma::record, norma::gradcheck, norma::save_safetensors, norma::load_safetensors,
    norma::load_metadata, norma::write_file, norma::device_name, norma::synchronize, norma::memory_stats,
    norma::reset_peak_memory, norma::empty_cache, norma::is_floating, norma::size_of, norma::dtype_of,
    norma::operator<<;

}  // namespace norma::ops
// NOLINTEND(misc-unused-using-decls)
