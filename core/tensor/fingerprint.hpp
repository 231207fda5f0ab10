// How a checkpoint tells, on the host, whether its second run has computed what its first one did. While either runs,
// each job notes in the buffer that it writes a hash of the tensors and numbers that it was given. So two tensors with
// one fingerprint have the same values, and no kernel has to compare them.
#pragma once

#include <cstring>
#include <functional>
#include <string_view>
#include <type_traits>

#include "core/base/setting.hpp"
#include "core/tensor/tensor_impl.hpp"

namespace norma::detail {

struct CheckpointRun {
  std::uint64_t serial = 0;
  bool is_second = false;
};
/// While the result lives, this thread is in a run of a checkpointed function. A first run inside another run is a part
/// of that.
[[nodiscard]] Setting<CheckpointRun> start_checkpoint_run(bool is_second);

/// Whether this thread is in a second run, and `maker` is not that run. The first run has then changed what `maker`
/// made, such as running statistics, and the second one has to leave it alone.
bool is_changed_already(std::uint64_t maker);

/// Whether the present run has met memory that may be written with no note: by `data_ptr()`, or by its lender.
bool fingerprints_are_unsure();

/// Hashes of one thing each.
std::uint64_t hash_of(const View& view);
inline std::uint64_t hash_of(const Tensor& tensor) { return tensor.defined() ? hash_of(tensor.impl()) : 0; }
inline std::uint64_t hash_of(std::string_view bytes) { return std::hash<std::string_view>()(bytes); }
inline std::uint64_t hash_of(const Shape& shape) {
  return hash_of(std::string_view(reinterpret_cast<const char*>(shape.begin()), shape.rank() * sizeof(int64_t)));
}
template <class Plain>
requires(std::is_arithmetic_v<Plain> || std::has_unique_object_representations_v<Plain>) std::uint64_t
    hash_of(const Plain& value) {
  if constexpr (sizeof value > sizeof(std::uint64_t)) {
    return hash_of(std::string_view(reinterpret_cast<const char*>(&value), sizeof value));
  } else {
    std::uint64_t bits = 0;
    std::memcpy(&bits, &value, sizeof value);
    return bits;
  }
}

template <class... Parts>
std::uint64_t fingerprint(const Parts&... parts) {
  const std::array hashes = {hash_of(parts)...};
  return hash_of(std::string_view(reinterpret_cast<const char*>(hashes.data()), sizeof hashes));
}

/// Says that a job writes to `out` what follows from `given`. It does nothing unless the present run has made `out`.
template <class... Given>
void note_work(const View& out, const Given&... given) {
  Storage& storage = *out.storage;
  if (storage.maker != 0 && storage.maker == checkpoint_run()) storage.origin = fingerprint(out, given...);
}

}  // namespace norma::detail
