#pragma once

#include <norma/tensor.hpp>
#include <string>
#include <vector>

#include "distributed/channel.hpp"

namespace norma::distributed {

/// The gradients of some parameters, which travel as one message. It ends with a count for each parameter of the ranks
/// that have a gradient for it.
class Bucket {
 public:
  struct Member {
    std::string name;
    Tensor parameter;
    std::int64_t offset = 0;  // in the message
    bool contributed = false;
    bool is_long_sum = false;  // of 16-bit gradients, which keeps its f32 digits for the next micro-batch
  };

  /// The parameters have one device, and one wide dtype. With no channel, this rank is the only one.
  Bucket(std::vector<Member> members, Channel* channel);

  const std::vector<Member>& members() const { return members_; }
  /// Takes the gradients from the parameters, and starts to add them up over the ranks.
  void send(double weight);
  /// Gives the parameters the sums.
  void receive();
  /// Lets go of the message, if there is one.
  void drop();

 private:
  Tensor part(std::int64_t offset, const Shape& shape) const;

  std::vector<Member> members_;
  Channel* channel_;
  TensorOptions options_;
  std::int64_t elements_ = 0;  // before the counts
  Tensor message_;
};

}  // namespace norma::distributed
