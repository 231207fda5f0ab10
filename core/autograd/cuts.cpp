// Finds the places where a gradient would be lost. A cut path is harmless unless a loss depends on it, as a logged
// value shows, so recording only notes the cuts, and backward refuses those that its gradient reaches.
#include <algorithm>

#include "core/autograd/tape.hpp"

namespace norma::detail {

TapeImpl::Cut TapeImpl::cut_of(const Tensor& tensor) const {
  if (!tensor.defined()) return Cut::none;
  const TensorImpl& impl = tensor.impl();
  const Storage& storage = *impl.storage;
  // A leaf may get new values at any time, and its views then have them too.
  const bool is_overwritten = !impl.viewed_leaf.defined() && impl.version != storage.version;
  if (is_result(impl)) return is_overwritten ? Cut::overwritten : Cut::none;
  if (impl.is_leaf || impl.is_frozen) return Cut::none;
  if (storage.copy_pass == pass_ && impl.version < storage.copy_version) return Cut::copied;
  if (is_overwritten) return Cut::none;  // it no longer has the values that came from a leaf
  if (impl.tape == id_) return impl.slot < 0 ? static_cast<Cut>(impl.slot) : Cut::freed;
  if (needs_grad(impl.viewed_leaf)) return Cut::early_view;
  return impl.epoch >= id_ ? Cut::elsewhere : Cut::none;
}

std::uint64_t TapeImpl::pass_of(const Tensor& source) const {
  return follows(source) && cut_of(source) != Cut::freed ? pass_ : 0;
}

void TapeImpl::note_sources(const Tensor& result, std::span<const Tensor> inputs) {
  TensorImpl& impl = result.impl();
  if (!is_floating(impl.dtype)) return;
  for (const Tensor& input : inputs) {
    if (!input.defined()) continue;
    note_view(result, input);
    impl.epoch = std::max(impl.epoch, leaf_behind(input).defined() ? present_epoch() : input.impl().epoch);
  }
}

void TapeImpl::refuse_cuts(const Tensor& output, bool has_loss_scale) const {
  refuse(cut_of(output), "backward");
  if (cuts_.empty()) return;
  const std::vector<bool> reached = reached_nodes(output);
  for (std::size_t i = cuts_.size(); i-- > 0;) {
    const auto [node, cut] = cuts_[i];
    const bool is_mended = has_loss_scale && cut == Cut::underflow;
    if (reached[node] && !is_mended) refuse(cut, nodes_[node].name);
  }
}

void TapeImpl::refuse(Cut cut, std::string_view user) {
  const auto because_input = [user](std::string_view cause, std::string_view remedy) {
    fail(
        "backward: an input of {} {}, so no gradient can pass through it; {}, or use detach() if it is meant to be a "
        "constant",
        user, cause, remedy);
  };
  switch (cut) {
    case Cut::none:
      return;
    case Cut::freed:
      return because_input("comes from a result that an earlier backward on this tape has freed",
                           "compute it again, add the losses and call backward once");
    case Cut::copied:
      return because_input("comes from a tensor that copy_from filled with a recorded value",
                           "build the tensor with cat or where");
    case Cut::overwritten:
      return because_input("is a recorded result whose buffer was then changed in place, as by fill or copy_from",
                           "make the new values with where or cat");
    case Cut::early_view:
      return because_input("comes from a view of a leaf that this tape has not recorded",
                           "take the view while the tape records");
    case Cut::elsewhere:
      return because_input("was computed from a leaf on another thread or on a nested tape",
                           "compute it on this tape, where gradients() with {.record = true} takes a derivative");
    case Cut::underflow:
      fail(
          "backward: {} ran under an f16 Autocast, in which small gradients become 0; use bf16, or pass a loss_scale "
          "to backward_with",
          user);
  }
}

}  // namespace norma::detail
