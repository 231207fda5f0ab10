#include "core/tensor/unloaded.hpp"

#include "core/base/setting.hpp"

namespace norma::detail {
namespace {

constinit thread_local const Storage* being_overwritten = nullptr;
constinit thread_local UnloadedReads reads_of_thread;

}  // namespace

void mark_unloaded(const Tensor& tensor) {
  auto& unloaded = tensor.impl().storage->unloaded;
  unloaded = std::make_shared<Unloaded>();
  unloaded->elements = tensor.numel();
}

void note_use_of_unloaded(const Storage& storage) {
  if (!is_unloaded(storage) || &storage == being_overwritten) return;
  if (!reads_of_thread.are_allowed) {
    fail(
        "build_module: {} was built with initialize = false and is now read, but needs to be loaded first; build a "
        "part that the checkpoint lacks with initial values",
        storage.unloaded->name);
  }
  reads_of_thread.have_happened = true;
}

UnloadedReads& unloaded_reads() { return reads_of_thread; }

void inherit_unloaded(const Tensor& tensor) {
  if (std::exchange(reads_of_thread.have_happened, false)) mark_unloaded(tensor);
}

void overwrite(const Tensor& target, const std::function<void()>& job) {
  const Storage& storage = *target.impl().storage;
  const Setting allowed(being_overwritten, &storage);
  job();
  if (is_unloaded(storage)) storage.unloaded->elements -= target.numel();
}

}  // namespace norma::detail
