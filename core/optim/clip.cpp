#include <algorithm>
#include <norma/create.hpp>
#include <norma/optim.hpp>
#include <set>

#include "core/base/trace.hpp"
#include "core/tensor/capture_record.hpp"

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

  std::vector<backend::ClipTarget> targets;
  targets.reserve(grads.size());
  for (const Tensor& grad : grads)
    targets.push_back({array_of(grad), grad.numel(), targets.empty() ? 0 : end_chunk(targets.back())});
  Tensor norm = empty({}, options);
  const Tensor factor = empty({}, {DType::f64, options.device});
  backend_of(norm).clip({targets, max_norm, array_of(norm), array_of(factor).as<double>()});

  // An optimizer applies the factor on its way, and `grad()` does for any other reader. But a buffer is scaled now if
  // its address may be in use, or if a replay has to find it as the capture did.
  const std::set<const Storage*> owned = buffers_owned_by(grads);
  const CaptureRecord* capture_record = CaptureRecord::current();
  std::vector<backend::UpdateTarget> scaled;
  for (std::size_t i = 0; i < grads.size(); ++i) {
    Storage& storage = *grads[i].impl().storage;
    if (!owned.contains(&storage)) {
      clipped[i].set_grad(empty(grads[i].shape(), grads[i].options()));
    } else if (storage.is_exposed || storage.capture != nullptr ||
               (capture_record != nullptr && capture_record->has_changed(storage))) {
      backend_of(norm).allocator().follow_users(*storage.block);
      ++storage.version;
    } else {
      grads[i].impl().factor = factor;
      continue;
    }
    scaled.push_back({.parameter = array_of(clipped[i].grad()),
                      .grad = targets[i].grad.data,
                      .count = targets[i].count,
                      .grad_factor = array_of(factor).as<double>()});
  }
  if (!scaled.empty())
    backend_of(norm).update({backend::UpdateRule::Kind::scale}, array_of(factor).as<double>(), scaled);
  return norm;
}

}  // namespace norma::optim
