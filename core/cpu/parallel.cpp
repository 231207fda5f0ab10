#include "core/cpu/parallel.hpp"

#include <omp.h>

#include <algorithm>
#include <exception>
#include <list>
#include <utility>

#include "core/backend/backend.hpp"

namespace norma::cpu {

using backend::CachingAllocator;
using std::int64_t;

namespace {

struct KeptBlock {
  CachingAllocator::Handle block;
  bool is_in_use;
};
constinit thread_local std::list<KeptBlock>* kept_blocks = nullptr;  // null outside a parallel region

}  // namespace

CachingAllocator::Handle take_scratch(std::size_t bytes) {
  CachingAllocator& allocator = backend::cpu_backend().allocator();
  if (kept_blocks == nullptr) return allocator.allocate(bytes);
  auto kept = std::find_if(kept_blocks->begin(), kept_blocks->end(),
                           [&](const KeptBlock& other) { return !other.is_in_use && other.block->bytes == bytes; });
  if (kept == kept_blocks->end()) kept = kept_blocks->insert(kept, {allocator.allocate(bytes), false});
  kept->is_in_use = true;
  return {kept->block.get(), [kept](backend::Block* /*block*/) { kept->is_in_use = false; }};
}

int thread_count() { return omp_get_max_threads(); }

void parallel_for(int64_t count, int64_t bytes, const std::function<void(int64_t, int64_t)>& body) {
  constexpr int64_t kBytesPerThread = 48 << 10;
  const int64_t useful = std::min(count, bytes / kBytesPerThread);
  if (useful < 2 || omp_in_parallel() != 0) return body(0, count);
  std::exception_ptr error;
  std::vector<std::list<KeptBlock>> blocks(thread_count());
  // Always the whole team: libgomp ends and starts threads when the team's size changes.
#pragma omp parallel default(none) shared(count, useful, body, error, blocks)
  {
    const int64_t threads = std::min<int64_t>(omp_get_num_threads(), useful);
    const int64_t thread = omp_get_thread_num();
    const auto start = [&](int64_t index) { return count / threads * index + std::min(index, count % threads); };
    auto* const outer = std::exchange(kept_blocks, &blocks[thread]);
    try {
      if (thread < threads) body(start(thread), start(thread + 1));
    } catch (...) {
#pragma omp critical(norma_parallel_error)
      error = std::current_exception();
    }
    kept_blocks = outer;
  }
  if (error) std::rethrow_exception(error);
}

}  // namespace norma::cpu
