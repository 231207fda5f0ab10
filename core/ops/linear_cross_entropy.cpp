// A model's last product and its loss, in chunks of rows.
#include <algorithm>
#include <norma/ops/checkpoint.hpp>

#include "core/ops/compose.hpp"
#include "core/ops/gemm.hpp"
#include "core/ops/loss.hpp"

namespace norma {

using namespace detail;

namespace {

constexpr const char* kLinearLoss = "linear_cross_entropy";
using Head = std::vector<Tensor>;  // x as [rows, in], the weight and the bias

/// The labels and the row weights have one axis of rows too.
struct Chunks {
  Tensor labels;
  CrossEntropyOptions options;

  /// Each chunk adds to the weight's gradient, so there are few, and their rows are whole tiles of a GEMM. A large call
  /// that takes an eighth at a time may still be too short for its GEMMs, and then takes up to a half.
  static int64_t length(const Head& head) {
    constexpr int64_t kChunks = 8, kTile = 128, kMostLogits = 1 << 28, kRowsForGemm = 4096;
    const int64_t rows = head[0].size(0), most = kMostLogits / std::max<int64_t>(head[1].size(0), 1) / kTile;
    const int64_t chunks = rows <= kRowsForGemm ? kChunks : std::clamp<int64_t>(rows / kRowsForGemm, 2, kChunks);
    return kTile * std::max<int64_t>(std::min(backend::ceil_div(rows, chunks * kTile), most), 1);
  }

  Tensor losses(const Tensor& logits, int64_t start) const {
    const auto part = [&](const Tensor& all) {
      return all.defined() ? all.slice(0, start, start + logits.size(0)) : all;
    };
    CrossEntropyOptions own = options;
    own.row_weight = part(options.row_weight);
    return row_losses(logits, part(labels), own);
  }

  /// The backward pass computes each chunk's logits again.
  Tensor all_losses(const Head& head) const {
    std::vector<Tensor> parts;
    int64_t start = 0;
    for (const Tensor& x : ops::split(head[0], length(head), 0)) {
      parts.push_back(ops::checkpoint(
          [*this, head, start](const Tensor& rows) { return losses(linear(rows, head[1], head[2]), start); }, x));
      start += x.size(0);
    }
    return cat(parts, 0);
  }

  /// The sum of a chunk's losses, and the gradient of its logits, which takes their place in memory.
  std::pair<Tensor, Tensor> with_gradient(Tensor logits, int64_t start) const {
    Tensor origin = zeros({}, logits.options()).set_requires_grad(), dlogits;
    Tape tape({origin});
    const auto keep = [&](const Tensor& dy) { return dlogits = dy, std::vector<Tensor>(1); };
    const Tensor loss = sum(losses(record(kLinearLoss, std::move(logits), {origin}, keep), start));
    tape.backward(loss);
    return {loss.detach(), dlogits};
  }

  /// The gradients of a sum are known but for a factor, so each chunk finds them at once, and saves that product.
  Tensor sum_with_gradients(const Head& head, DType dtype) const {
    const std::array needs = {is_recorded(head[0]), is_recorded(head[1]), is_recorded(head[2])};
    Head rounded(3), grads(3);
    for (int i = 0; i < 3; ++i) rounded[i] = head[i].defined() ? head[i].detach().to(dtype) : Tensor();
    std::vector<Tensor> sums, dx;
    int64_t start = 0;
    for (const Tensor& x : ops::split(rounded[0], length(head), 0)) {
      const auto [loss, dlogits] =
          with_gradient(linear(x, rounded[1], rounded[2]), std::exchange(start, start + x.size(0)));
      sums.push_back(loss.reshape(1));
      GemmGroup gemms(dtype, x.device());
      if (needs[0]) dx.push_back(gemms.add(dlogits, rounded[1], {}, dtype));
      if (needs[1]) grads[1] = gemms.add(transposed(dlogits), x, {}, DType::f32, grads[1]);
      gemms.run();
      if (needs[2])
        grads[2] = in_wide_dtype(sum(dlogits, 0)) + (grads[2].defined() ? grads[2] : zeros({}, x.options()));
    }
    if (needs[0]) grads[0] = cat(dx, 0);
    const std::array saved = {save(head[0]), save(head[1]),        save(head[2]),
                              save(labels),  save(options.weight), save(options.row_weight)};
    const auto backward = [*this, grads, saved, autocast = scope_state().autocast](const BackwardContext& context) {
      if (context.is_recorded) {
        for (const Saved& tensor : saved) (void)tensor.get();  // which throws if it has changed
        return differentiate(context, {saved[0].get(), saved[1].get(), saved[2].get()}, [&](const Head& tied) {
          const ScopeGuard as_before({.autocast = autocast, .ends_autocast = true});
          return std::vector{sum(all_losses(tied))};
        });
      }
      Head scaled = grads;
      for (Tensor& grad : scaled) grad = grad.defined() ? grad * context.grads[0] : grad;
      return scaled;
    };
    return record_one(kLinearLoss, sum(cat(sums, 0)), {head[0], head[1], head[2]}, backward, kTwiceDifferentiable);
  }
};

}  // namespace

Tensor linear_cross_entropy(const Tensor& x, const Tensor& weight, const Tensor& labels,
                            const CrossEntropyOptions& options, const Tensor& bias) {
  const backend::Trace trace(kLinearLoss);
  const DType dtype = check_linear(kLinearLoss, x, weight, bias);
  check_labels(kLinearLoss, x.shape().with(-1, weight.size(0)), x, labels, options);
  const Shape leading = leading_axes(x.shape(), 1);
  const int64_t rows = leading.numel();
  const Head head = {x.reshape({rows, x.size(-1)}), weight, bias};
  Chunks chunks{labels.reshape(is_floating(labels.dtype()) ? Shape(rows, weight.size(0)) : Shape(rows)), options};
  if (options.row_weight.defined()) chunks.options.row_weight = options.row_weight.reshape(rows);
  // In f16, the gradients need the loss scale that a backward pass brings.
  const bool is_early = options.reduction != LossReduction::none && dtype != DType::f16 &&
                        is_recorded(x, weight, bias) && !is_recorded(labels, options.weight, options.row_weight);
  const Tensor losses = is_early ? chunks.sum_with_gradients(head, dtype) : chunks.all_losses(head).reshape(leading);
  return reduced(losses, labels, options).to(loss_dtype(dtype));
}

}  // namespace norma
