#include <norma/format.hpp>
#include <norma/nn/attention.hpp>

#include "core/autograd/tape.hpp"
#include "layers/initial.hpp"

namespace norma::nn {
namespace {

std::int64_t checked_width(std::int64_t width, std::int64_t heads) {
  if (heads < 1 || width < 1 || width > 1 << 30 || width % heads != 0) {
    fail("MultiheadAttention: got width {} and {} heads, but needs a width in [1, 2^30] that the heads divide", width,
         heads);
  }
  return width;
}

/// A view where each row's heads lie side by side, even with gaps between the rows.
Tensor joined_heads(const Tensor& x) {
  const Shape shape = {x.size(0), x.size(2), x.size(1) * x.size(3)};
  if (x.stride(1) != x.size(3) * x.stride(3) || x.requires_grad()) return x.transpose(1, 2).reshape(shape);
  const detail::View& heads = x.impl();
  return detail::make_tensor(
      {heads.storage, heads.dtype, shape, {x.stride(0), x.stride(2), x.stride(3)}, heads.offset});
}

}  // namespace

Tensor split_heads(const Tensor& x, std::int64_t heads) {
  if (x.rank() != 3 || heads < 1 || x.size(2) % heads != 0) {
    fail("split_heads: got shape {} and {} heads, but needs [batch, length, a width that they divide]", x.shape(),
         heads);
  }
  // Unlike reshape, this is a view of a slice too, such as q in a packed projection.
  const std::int64_t width = x.size(2) / heads;
  detail::View view = x.impl();
  view.shape = {x.size(0), heads, x.size(1), width};
  view.strides = {x.stride(0), width * x.stride(2), x.stride(1), x.stride(2)};
  return detail::record_unary("split_heads", detail::make_tensor(std::move(view)), x, joined_heads);
}

Tensor join_heads(const Tensor& x) {
  if (x.rank() != 4) fail("join_heads: got shape {}, but needs [batch, heads, length, width]", x.shape());
  return x.transpose(1, 2).reshape({x.size(0), x.size(2), x.size(1) * x.size(3)});
}

MultiheadAttention::MultiheadAttention(std::int64_t width, std::int64_t heads, const MultiheadAttentionConfig& config)
    : out_proj(checked_width(width, heads), width, {config.bias}), heads_(heads), config_(config) {
  in_proj_weight = detail::initial_uniform({3 * width, width}, 4 * width, std::sqrt(6.0));  // Glorot's rule
  if (!config.bias) return;
  in_proj_bias = zeros(3 * width).set_requires_grad();
  out_proj.bias.fill(0);
}

void MultiheadAttention::visit(Visitor& visitor) {
  visitor.parameter("in_proj_weight", in_proj_weight);
  if (in_proj_bias.defined()) visitor.parameter("in_proj_bias", in_proj_bias);
  visitor.module("out_proj", out_proj);
}

Tensor MultiheadAttention::operator()(const Tensor& x, const Tensor& padding_mask) const {
  return (*this)(x, x, x, padding_mask);
}

Tensor MultiheadAttention::operator()(const Tensor& query, const Tensor& key, const Tensor& value,
                                      const Tensor& padding_mask) const {
  const std::int64_t width = in_proj_weight.size(1);
  const auto project = [&](const Tensor& x, std::int64_t which) {
    if (x.rank() != 3 || x.size(2) != width) {
      fail("MultiheadAttention: an input has shape {}, but needs [batch, length, {}]", x.shape(), width);
    }
    const auto part = [&](const Tensor& all) {
      return all.defined() ? all.slice(0, which * width, (which + 1) * width) : all;
    };
    return split_heads(linear(x, part(in_proj_weight), part(in_proj_bias)), heads_);
  };
  const Tensor q = project(query, 0), k = project(key, 1), v = project(value, 2);
  return out_proj(join_heads(scaled_dot_product_attention(
      q, k, v, {.causal = config_.causal, .padding_mask = padding_mask, .dropout = training() ? config_.dropout : 0})));
}

}  // namespace norma::nn
