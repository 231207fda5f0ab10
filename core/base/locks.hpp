// The locks that work on the CPU takes. They are in one table so that fork() can wait for them all: a child has only
// the thread that forked, and would wait for ever for a lock that another thread held.
#pragma once

#include <mutex>

namespace norma::detail {

/// A thread that holds one of these may take only those that come after it.
enum class Lock { random, gradients, graphs, scopes, faults, primitives, cpu_memory };

/// The mutexes work from before the first static constructor until after the last destructor. Those of one kind are
/// shared out among objects by their addresses, so that unrelated objects seldom wait for one another.
std::mutex& mutex_of(Lock lock, const void* object = nullptr);

}  // namespace norma::detail
