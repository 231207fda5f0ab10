#include "distributed/bucket.hpp"

#include <algorithm>
#include <norma/create.hpp>

#include "core/autograd/pass.hpp"
#include "core/base/trace.hpp"
#include "core/tensor/capture_record.hpp"
#include "core/tensor/map.hpp"
#include "distributed/job.hpp"

namespace norma::distributed {
namespace {

/// A Graph's replays cannot ask the other ranks, and its first call has to reach the parameters that they will.
bool is_in_graph(Device device) {
  return device.is_cuda() &&
         (detail::CaptureRecord::current() != nullptr || backend::backend_of(device).is_capturing());
}

}  // namespace

Bucket::Bucket(std::vector<Member> members, Channel* channel)
    : members_(std::move(members)),
      channel_(channel),
      options_{backend::wide_dtype(members_[0].parameter.dtype()), members_[0].parameter.device()} {
  // Odd sizes go last, so that the other gradients are aligned for vector loads.
  std::stable_partition(members_.begin(), members_.end(),
                        [](const Member& member) { return member.parameter.numel() % 16 == 0; });
  for (Member& member : members_) member.offset = std::exchange(elements_, elements_ + member.parameter.numel());
}

Tensor Bucket::part(std::int64_t offset, const Shape& shape) const {
  return detail::make_tensor(
      {message_.impl().storage, options_.dtype, shape, detail::contiguous_strides(shape), offset});
}

void Bucket::send(double weight) {
  const backend::Trace trace("all_reduce");
  // A new buffer, because the last step's gradients are parts of the last one, and the user may have kept them.
  message_ = empty(elements_ + std::ssize(members_), options_);
  part(elements_, members_.size()).fill(1);
  for (std::int64_t i = 0; i < std::ssize(members_); ++i) {
    Member& member = members_[i];
    Tensor place = part(member.offset, member.parameter.shape());
    const Tensor grad = member.parameter.grad();
    member.parameter.zero_grad();
    member.contributed = grad.defined() && weight != 0;
    member.is_long_sum = grad.defined() && grad.impl().unrounded.defined();
    if (member.contributed) {
      detail::map_into(place.impl(), detail::MapOp::multiply, options_.dtype,
                       {member.is_long_sum ? detail::widened_sum(grad) : grad, weight});
      continue;
    }
    place.fill(0);
    member.contributed = is_in_graph(options_.device);
    if (!member.contributed) part(elements_ + i, {}).fill(0);
  }
  if (channel_ == nullptr) return;
  if (!options_.device.is_cuda()) Job::get().agree("DataParallel::backward", members_[0].name);
  channel_->sum(detail::array_of(message_), message_.numel());
}

void Bucket::receive() {
  if (channel_ != nullptr) channel_->join();
  std::vector<double> counts;
  for (std::size_t i = 0; i < members_.size(); ++i) {
    Member& member = members_[i];
    if (member.parameter.grad().defined()) {
      fail(
          "DataParallel::backward: {:?} got more gradient after it was sent, but a parameter that this tape uses needs "
          "to be left alone by the tapes that run inside its backward pass",
          member.name);
    }
    // This waits for a GPU, so only a rank that does not know asks.
    if (!member.contributed && counts.empty()) counts = part(elements_, members_.size()).to_vector<double>();
    if (!member.contributed && counts[i] == 0) continue;
    const Tensor sum = part(member.offset, member.parameter.shape());
    member.parameter.set_grad(detail::packed(sum, member.parameter.dtype()));
    if (member.is_long_sum) member.parameter.grad().impl().unrounded = sum;
  }
  message_ = {};
}

void Bucket::drop() {
  if (message_.defined() && channel_ != nullptr) channel_->join();
  message_ = {};
}

}  // namespace norma::distributed
