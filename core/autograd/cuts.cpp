// Finds the places where a gradient is lost. A cut path is harmless unless a loss depends on it, as a logged value
// shows, so recording only notes the cuts, and backward warns of those that its gradient reaches.
#include "core/autograd/tape.hpp"
#include "core/base/warn.hpp"

namespace norma::detail {

TapeImpl::Cut TapeImpl::cut_of(const Tensor& tensor) const {
  if (!tensor.defined()) return Cut::none;
  const TensorImpl& impl = tensor.impl();
  const Storage& storage = *impl.storage;
  // A leaf may get new values at any time, and its views then have them too.
  if (is_result(impl)) return impl.views_leaf || impl.version == storage.version ? Cut::none : Cut::overwritten;
  if (impl.is_leaf || impl.is_frozen) return Cut::none;
  if (storage.copy_pass == pass_ && impl.version < storage.copy_version) return Cut::copied;
  // What has been overwritten since no longer has the values that the tape knew.
  if (impl.tape != id_ || (!impl.views_leaf && impl.version != storage.version)) return Cut::none;
  return impl.slot < 0 ? static_cast<Cut>(impl.slot) : Cut::freed;
}

std::uint64_t TapeImpl::pass_of(const Tensor& source) const {
  return needs_grad(source) || cut_of(source) == Cut::copied ? pass_ : 0;
}

void TapeImpl::warn_of_cuts(const Tensor& output) const {
  warn_of(cut_of(output), "backward");
  const int64_t root = edge_to(output).slot;
  if (cuts_.empty() || root < 0) return;
  std::vector<bool> reached(slots_.size());
  reached[root] = true;
  std::size_t edge = edges_.size(), slot = slots_.size(), cut = cuts_.size();
  for (std::size_t node = nodes_.size(); node-- > 0;) {
    bool contributes = false;
    for (; slot > nodes_[node].first_slot; --slot) contributes = contributes || reached[slot - 1];
    for (; edge > nodes_[node].first_edge; --edge) {
      if (contributes && edges_[edge - 1].slot >= 0) reached[edges_[edge - 1].slot] = true;
    }
    for (; cut > 0 && cuts_[cut - 1].node == node; --cut) {
      if (contributes) warn_of(cuts_[cut - 1].cut, nodes_[node].name);
    }
  }
}

void TapeImpl::warn_of(Cut cut, std::string_view user) {
  if (cut == Cut::freed) {
    warn(
        "backward: an input of {} comes from a result that an earlier backward on this tape has freed, so no gradient "
        "passes through it; compute it again, add the losses and call backward once, or detach() it if it is meant "
        "to be a constant",
        user);
  } else if (cut == Cut::copied) {
    warn(
        "backward: an input of {} comes from a tensor that copy_from filled with a recorded value, and no gradient "
        "passes through that copy; build the tensor with cat or where, or copy the value's detach() if it is meant "
        "to be a constant",
        user);
  } else if (cut == Cut::overwritten) {
    warn(
        "backward: an input of {} is a recorded result whose buffer was then changed in place, as by fill or "
        "copy_from, so its gradient is that of the old values; make the new values with where or cat",
        user);
  }
}

}  // namespace norma::detail
