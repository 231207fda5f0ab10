#include <algorithm>
#include <norma/create.hpp>
#include <norma/optim.hpp>
#include <set>

#include "core/base/trace.hpp"
#include "core/tensor/tensor_impl.hpp"

namespace norma::optim {

using namespace detail;

namespace {

/// The buffers that nothing refers to but these gradients, each to elements of its own, as in a bucket of DataParallel.
/// The gradients are contiguous, and no two are one handle.
std::set<const Storage*> buffers_owned_by(const std::vector<Tensor>& grads) {
  std::map<const Storage*, std::vector<const View*>> views;
  for (const Tensor& grad : grads) views[grad.impl().storage.get()].push_back(&grad.impl());
  std::set<const Storage*> owned;
  for (auto& [storage, parts] : views) {
    if (!storage->block || parts[0]->storage.use_count() != std::ssize(parts)) continue;
    std::sort(parts.begin(), parts.end(), [](const View* a, const View* b) { return a->offset < b->offset; });
    const auto overlap = [](const View* a, const View* b) { return may_overlap(*a, *b); };
    if (std::adjacent_find(parts.begin(), parts.end(), overlap) == parts.end()) owned.insert(storage);
  }
  return owned;
}

}  // namespace

Tensor clip_grad_norm(const std::vector<Tensor>& parameters, double max_norm) {
  const backend::Trace trace("clip_grad_norm");
  if (!(max_norm >= 0)) fail("clip_grad_norm: max_norm is {}, but needs to be 0 or more", max_norm);
  std::set<const TensorImpl*> seen;
  std::vector<Tensor> clipped, grads;
  Tensor first;
  TensorOptions options;
  for (Tensor parameter : parameters) {
    if (!parameter.defined() || !parameter.grad().defined() || !seen.insert(&parameter.impl()).second) continue;
    if (!first.defined()) first = parameter;
    require_floating("clip_grad_norm", "a parameter", parameter);
    require_same_device("clip_grad_norm", "a parameter", parameter, first);
    options = {parameter.dtype() == DType::f64 ? DType::f64 : options.dtype, parameter.device()};
    if (parameter.numel() == 0) continue;
    // This makes a new handle, so one that the caller has kept counts as another owner of the buffer.
    parameter.set_grad(packed(parameter.grad()));
    grads.push_back(parameter.grad());
    clipped.push_back(std::move(parameter));
  }
  if (clipped.empty()) return zeros({}, options);

  const std::set<const Storage*> owned = buffers_owned_by(grads);
  backend::Backend& device = backend_of(first);
  std::vector<Tensor> outs;
  std::vector<backend::ClipTarget> targets;
  for (const Tensor& grad : grads) {
    Storage& storage = *grad.impl().storage;
    const bool is_in_place = owned.contains(&storage);
    if (is_in_place) device.allocator().follow_users(*storage.block);
    const Tensor& out = outs.emplace_back(is_in_place ? grad : empty(grad.shape(), grad.options()));
    targets.push_back({array_of(grad), out.data_ptr(), grad.numel(), targets.empty() ? 0 : end_chunk(targets.back())});
    ++out.impl().storage->version;
  }
  Tensor norm = empty({}, options);
  device.clip({targets, max_norm, array_of(norm)});
  for (std::size_t i = 0; i < clipped.size(); ++i) clipped[i].set_grad(outs[i]);
  return norm;
}

}  // namespace norma::optim
