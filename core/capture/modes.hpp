// The switches on the host that change what a Graph's body does.
#pragma once

#include <memory>

namespace norma::detail {

/// Tells the Graph whose body this thread is running, if any, of a switch that is about to be read or set, such as a
/// module's training mode. The Graph replays only while the switch is as its body found it.
void note_mode(const std::shared_ptr<bool>& mode);

}  // namespace norma::detail
