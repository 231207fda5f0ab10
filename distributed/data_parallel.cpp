#include <algorithm>
#include <cmath>
#include <norma/distributed.hpp>
#include <sstream>
#include <unordered_map>

#include "core/tensor/tensor_impl.hpp"
#include "distributed/bucket.hpp"
#include "distributed/job.hpp"
#include "layers/flat_module.hpp"

namespace norma::distributed {
namespace {

using detail::FlatModule;
using std::int64_t;

bool is_trained(const FlatModule::Entry& entry) {
  return entry.role == FlatModule::Role::parameter && entry.tensor.requires_grad();
}

/// A line for each thing that the ranks need to have in common.
std::string describe(const FlatModule& flat, const DataParallelOptions& options) {
  std::string text;
  std::unordered_map<const detail::TensorImpl*, std::string_view> first_names;
  for (const FlatModule::Entry& entry : flat.entries) {
    const Tensor& tensor = entry.tensor;
    const std::string_view first_name = first_names.emplace(&tensor.impl(), entry.name).first->second;
    text += fmt::format("{:?} as {} {}{}{}{}\n", entry.name, tensor.dtype(), tensor.shape(),
                        tensor.device().is_cuda() ? " on a GPU" : "", is_trained(entry) ? "" : ", not trained",
                        entry.repeats ? fmt::format(", tied to {:?}", first_name) : "");
  }
  return text + fmt::format("no more tensors\nbucket_bytes of {}\n", options.bucket_bytes);
}

void require_same(const std::string& description) {
  const std::vector<std::string> all = Job::get().gather("DataParallel", description);
  for (std::size_t rank = 1; rank < all.size(); ++rank) {
    std::istringstream first(all[0]), other(all[rank]);
    for (std::string expected, got; std::getline(first, expected) && std::getline(other, got);) {
      if (got == expected) continue;
      fail("DataParallel: rank {} has {} where rank 0 has {}, but all ranks need the same model", rank, got, expected);
    }
  }
}

/// Backward reaches the parameters roughly from the last to the first. A small first bucket gets under way early.
std::vector<std::vector<Bucket::Member>> group(const FlatModule& flat, int64_t most_bytes) {
  std::vector<std::vector<Bucket::Member>> groups;
  const auto kind = [](const Tensor& t) { return std::pair(t.device(), backend::wide_dtype(t.dtype())); };
  int64_t room = 0, next_room = 1 << 20;
  for (const FlatModule::Entry& entry : std::vector(flat.entries.rbegin(), flat.entries.rend())) {
    if (entry.repeats || !is_trained(entry)) continue;
    if (room <= 0 || kind(entry.tensor) != kind(groups.back()[0].parameter)) {
      groups.emplace_back();
      room = std::min(next_room, most_bytes);
      next_room = room + std::min(room, most_bytes - room);
    }
    groups.back().push_back({entry.name, entry.tensor});
    room -= entry.tensor.numel() * size_of(kind(entry.tensor).second);
  }
  return groups;
}

}  // namespace

struct DataParallel::Impl {
  struct Parameter {
    std::string name;
    Tensor tensor;
    TensorOptions options;
    bool trained;
  };

  void require_unchanged() const {
    for (const auto& [name, tensor, options, trained] : parameters) {
      if (tensor.dtype() == options.dtype && tensor.device() == options.device && tensor.requires_grad() == trained)
        continue;
      fail(
          "DataParallel::backward: {:?} has another dtype, device or requires_grad than at the start; make a new "
          "DataParallel",
          name);
    }
  }

  /// All ranks send the buckets in one order, so one that is ready waits for those before it.
  /// A parameter that this rank did not use is never reported, and its bucket goes at the end.
  void run(Tape& tape, const Tensor& loss, double weight) {
    std::vector<std::size_t> ready(buckets.size());
    std::size_t sent = 0;
    const auto on_ready = [&](const Tensor& leaf) {
      if (const auto found = bucket_of.find(&leaf.impl()); found != bucket_of.end()) ++ready[found->second];
      while (sent < buckets.size() && ready[sent] == buckets[sent].members().size()) buckets[sent++].send(weight);
    };
    if (weight != 0) tape.backward_with(loss, {.loss_scale = loss_scale, .hook = on_ready});
    while (sent < buckets.size()) buckets[sent++].send(weight);
    for (Bucket& bucket : buckets) bucket.receive();
  }

  std::vector<Parameter> parameters;
  std::vector<Bucket> buckets;
  std::unordered_map<const detail::TensorImpl*, std::size_t> bucket_of;
  std::optional<double> loss_scale;
  bool alone = true;
};

DataParallel::DataParallel(const World& world, nn::Module& model, const DataParallelOptions& options)
    : impl_(std::make_unique<Impl>()) {
  const FlatModule flat(model);
  require_same(describe(flat, options));
  if (options.bucket_bytes < 1)
    fail("DataParallel: bucket_bytes is {}, but needs to be 1 or more", options.bucket_bytes);
  impl_->loss_scale = options.loss_scale;
  for (auto& members : group(flat, options.bucket_bytes)) {
    for (const Bucket::Member& member : members) impl_->bucket_of[&member.parameter.impl()] = impl_->buckets.size();
    Channel* channel = world.channel("DataParallel", members[0].parameter.device());
    impl_->alone = impl_->alone && channel == nullptr;
    impl_->buckets.emplace_back(std::move(members), channel);
  }
  for (const FlatModule::Entry& entry : flat.entries) {
    if (entry.repeats) continue;
    world.broadcast(entry.tensor);
    if (entry.role != FlatModule::Role::parameter) continue;
    impl_->parameters.push_back({entry.name, entry.tensor, entry.tensor.options(), is_trained(entry)});
  }
}

DataParallel::DataParallel(DataParallel&&) noexcept = default;
DataParallel& DataParallel::operator=(DataParallel&&) noexcept = default;
DataParallel::~DataParallel() = default;

void DataParallel::backward(Tape& tape, const Tensor& loss) { backward(tape, loss, 1.0 / Job::get().size()); }

void DataParallel::backward(Tape& tape, const Tensor& loss, double weight) {
  if (!impl_) fail("DataParallel::backward: got one that has been moved from, but needs one with a model");
  if (!(weight >= 0) || std::isinf(weight)) {
    fail("DataParallel::backward: the weight is {}, but needs to be finite and 0 or more", weight);
  }
  impl_->require_unchanged();
  if (impl_->alone && weight == 1) return tape.backward_with(loss, {.loss_scale = impl_->loss_scale});
  try {
    impl_->run(tape, loss, weight);
  } catch (...) {
    for (Bucket& bucket : impl_->buckets) bucket.drop();
    throw;
  }
}

}  // namespace norma::distributed
