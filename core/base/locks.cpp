#include "core/base/locks.hpp"

#include <omp.h>
#include <pthread.h>

#include <array>
#include <cstdint>

namespace norma::detail {
namespace {

constexpr std::size_t kLockKinds = static_cast<std::size_t>(Lock::cpu_memory) + 1;
constexpr std::size_t kMutexesOfAKind = 7;  // a prime, because addresses are aligned

struct alignas(64) MutexInOwnLine {
  std::mutex mutex;
};
constinit std::array<MutexInOwnLine, kLockKinds * kMutexesOfAKind> all_mutexes;

void before_fork() {
  // The child would wait for this thread's OpenMP workers, in our loops and in those of oneDNN and OpenBLAS. They end
  // here, and each process starts its own at its next loop.
  omp_pause_resource_all(omp_pause_soft);
  for (auto& entry : all_mutexes) entry.mutex.lock();
}

void after_fork() {
  for (auto& entry : all_mutexes) entry.mutex.unlock();
}

[[maybe_unused]] const int fork_handlers = pthread_atfork(before_fork, after_fork, after_fork);

}  // namespace

std::mutex& mutex_of(Lock lock, const void* object) {
  const std::size_t share = reinterpret_cast<std::uintptr_t>(object) % kMutexesOfAKind;
  return all_mutexes[static_cast<std::size_t>(lock) * kMutexesOfAKind + share].mutex;
}

}  // namespace norma::detail
