#pragma once

namespace bench {

/// Times, on the CPU, jobs that put many nodes on a tape, at one size and at ten times that. Returns whether each took
/// at most 15 times as long.
bool time_scaling();

}  // namespace bench
