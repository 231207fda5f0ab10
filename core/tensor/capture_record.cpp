#include "core/tensor/capture_record.hpp"

#include <algorithm>
#include <unordered_set>

#include "core/tensor/map.hpp"

namespace norma::detail {
namespace {
thread_local CaptureRecord* watched = nullptr;
}  // namespace

Setting<CaptureRecord*> CaptureRecord::watch() { return {watched, this}; }
CaptureRecord* CaptureRecord::current() { return watched; }

CaptureRecord::Identity::Identity(const Tensor& tensor) {
  if (!tensor.defined()) return;
  const View& view = tensor.impl();
  address = view.storage.get();
  for (const Tensor& other : {tensor.impl().unrounded, tensor.impl().factor}) {
    if (other.defined()) companion = other.impl().storage.get();
  }
  keeps_address = view.storage;
  offset = view.offset;
  strides = view.strides;
}

bool CaptureRecord::Identity::is(const Tensor& tensor) const {
  const Identity other(tensor);
  return address == other.address && companion == other.companion && offset == other.offset && strides == other.strides;
}

void CaptureRecord::note(const std::shared_ptr<Storage>& storage, bool is_new) {
  if (buffers_.contains(storage.get())) return;
  buffers_[storage.get()] = {storage, storage->version, is_new, storage->block == nullptr};
  uses_borrowed_memory_ |= storage->block == nullptr && storage->data != nullptr;
  if (std::ranges::find(devices_, storage->device) == devices_.end()) devices_.push_back(storage->device);
}

void CaptureRecord::note_new(const std::shared_ptr<Storage>& storage) { note(storage, true); }
void CaptureRecord::note_use(const std::shared_ptr<Storage>& storage) { note(storage, false); }

void CaptureRecord::note_grad(const Tensor& leaf, bool reads) {
  if (!grads_.contains(&leaf.impl())) grads_.emplace(&leaf.impl(), Grad{leaf, reads, Identity(leaf.impl().grad)});
}

bool CaptureRecord::has_changed(const Storage& storage) const {
  const auto found = buffers_.find(&storage);
  return found != buffers_.end() && !found->second.is_new && found->second.version != storage.version;
}

void CaptureRecord::note_rounded(const Tensor& original, const Tensor& rounded) {
  const std::shared_ptr<Storage>& storage = original.impl().storage;
  note_use(storage);
  if (!buffers_.at(storage.get()).is_new) rounded_.try_emplace(&rounded.impl(), RoundedCopy{storage, rounded});
}

bool CaptureRecord::RoundedCopy::holds_for(const Storage& storage) const {
  const Tensor& present = storage.by_products.rounded;
  return storage.by_products_hold() && present.defined() && &present.impl() == &rounded.impl();
}

void CaptureRecord::RoundedCopy::leave_with(Storage& storage) const {
  if (storage.capture == nullptr && !holds_for(storage)) storage.by_products = {rounded, {}, storage.version};
}

void CaptureRecord::round_again() const {
  for (const auto& [impl, copy] : rounded_) {
    const auto original = copy.original.lock();
    if (!original || copy.holds_for(*original)) continue;
    map_into(*impl, MapOp::copy, DType::f32, {make_tensor({original, DType::f32, impl->shape, impl->strides})});
    ++impl->storage->version;
    copy.leave_with(*original);
  }
}

void CaptureRecord::finish() {
  for (auto& [impl, copy] : rounded_) {
    if (const auto original = copy.original.lock()) copy.holds_after = copy.holds_for(*original);
  }
  std::unordered_set<const Storage*> old_grads;
  for (auto& [impl, grad] : grads_) {
    const auto lock = lock_grad(grad.leaf);
    grad.after = impl->grad;
    old_grads.insert({grad.before.address, grad.before.companion});
  }
  for (auto& [address, buffer] : buffers_) {
    if (const auto storage = buffer.storage.lock()) {
      buffer.changed = buffer.is_new || storage->version != buffer.version;
      const std::lock_guard lock(mutex_of(Lock::graphs));
      std::erase_if(storage->stale_flags, [](const auto& flag) { return flag.expired(); });
      storage->stale_flags.push_back(stale_);
    } else if (!buffer.is_new && !buffer.is_borrowed && !old_grads.contains(address)) {
      dropped_an_input_ = true;
    }
  }
  std::erase_if(buffers_, [](const auto& entry) { return entry.second.storage.expired(); });
}

bool CaptureRecord::finds_its_grads() const {
  return std::all_of(grads_.begin(), grads_.end(), [](const auto& entry) {
    const auto lock = lock_grad(entry.second.leaf);
    return !entry.second.was_read || entry.second.before.is(entry.first->grad);
  });
}

void CaptureRecord::repeat_effects() const {
  for (const auto& [address, buffer] : buffers_) {
    if (const auto storage = buffer.storage.lock(); storage && buffer.changed) ++storage->version;
  }
  for (const auto& [impl, grad] : grads_) {
    const auto lock = lock_grad(grad.leaf);
    grad.leaf.impl().grad = grad.after;
  }
  for (const auto& [impl, copy] : rounded_) {
    const auto original = copy.original.lock();
    if (original && copy.holds_after) copy.leave_with(*original);
  }
}

void abandon_buffer(const Tensor& tensor) {
  const std::lock_guard lock(mutex_of(Lock::graphs));
  for (const auto& weak : tensor.impl().storage->stale_flags) {
    if (const auto flag = weak.lock()) *flag = true;
  }
}

Tensor& grad_to_read(const Tensor& leaf) {
  if (watched != nullptr) watched->note_grad(leaf, true);
  Tensor& grad = leaf.impl().grad;
  // The result has a buffer of its own, because a Graph writes the old one again.
  if (grad.defined() && grad.impl().factor.defined())
    grad = map_like(grad, MapOp::multiply, {grad, grad.impl().factor});
  return grad;
}

Tensor grad_before_factor(const Tensor& leaf) {
  if (const auto lock = lock_grad(leaf); leaf.impl().grad.defined() && leaf.impl().grad.impl().factor.defined()) {
    if (watched != nullptr) watched->note_grad(leaf, true);
    return leaf.impl().grad;
  }
  return leaf.grad();
}

Tensor& grad_to_replace(const Tensor& leaf) {
  if (watched != nullptr) watched->note_grad(leaf, false);
  return leaf.impl().grad;
}

}  // namespace norma::detail
