#include "core/backend/allocator.hpp"

#include <algorithm>
#include <bit>
#include <cstdlib>

#include "core/base/fail.hpp"

namespace norma::backend {
namespace {

constexpr std::size_t kMebibyte = 1 << 20;

/// 32 classes to each doubling, but no step above 8 MiB.
std::size_t size_class(std::size_t bytes) {
  const std::size_t step = std::clamp<std::size_t>(std::bit_floor(bytes) / 32, 256, 8 * kMebibyte);
  return (bytes + step - 1) & ~(step - 1);
}

/// What a tensor holds of its block, which may be much larger.
int64_t held(const Block& block) {
  const std::size_t needed = size_class(block.bytes);
  return static_cast<int64_t>(block.capacity > needed + needed / 8 ? needed : block.capacity);
}

bool usable_by(const Block& block, const Timeline* timeline) {
  return std::all_of(block.timelines.begin(), block.timelines.end(),
                     [&](const auto& used) { return used.get() == timeline || used->can_precede(timeline); });
}

}  // namespace

// A memory checker sees an overrun only if each tensor is its own allocation of the exact size.
CachingAllocator::CachingAllocator(System system)
    : system_(std::move(system)), caching_(std::getenv("NORMA_NO_CACHE") == nullptr) {}

CachingAllocator::Handle CachingAllocator::allocate(std::size_t bytes) {
  if (lender_) return lender_(bytes);
  const std::shared_ptr<Timeline> timeline = system_.current_timeline ? system_.current_timeline() : nullptr;
  std::unique_lock lock(mutex_);
  const Inspector* inspector = inspector_;
  const std::size_t margin = inspector != nullptr ? Inspector::kMargin : 0;
  const std::size_t capacity = caching_ ? size_class(bytes + 2 * margin) : bytes + 2 * margin;

  // A block up to an eighth larger will do, so that changing shapes do not fill the cache with near misses. The kernel
  // clears each new page of the CPU's memory, which takes longer than most operations, so there it may be twice as
  // large.
  const std::size_t slack = system_.overcommits && capacity >= kMebibyte ? capacity : capacity / 8;
  const std::size_t largest = caching_ ? capacity + slack : capacity;
  std::unique_ptr<Block> block;
  for (auto found = cached_.lower_bound(capacity); !block && found != cached_.end() && found->first <= largest;
       ++found) {
    block = take_cached(found->second, timeline.get());
  }
  if (!block) block = take_new(capacity);
  block->data = static_cast<char*>(block->base) + margin;
  block->bytes = bytes;
  block->timelines.assign(timeline ? 1 : 0, timeline);
  stats_.in_use += held(*block);
  stats_.peak = std::max(stats_.peak, stats_.in_use);
  highest_use_ = std::max(highest_use_, stats_.in_use);
  lock.unlock();

  if (inspector != nullptr) inspector->handed_out(*block);
  return {block.release(), [this, inspector](Block* returned) {
            if (inspector != nullptr) inspector->returned(*returned);
            release(std::unique_ptr<Block>(returned));
          }};
}

std::unique_ptr<Block> CachingAllocator::take_cached(std::vector<std::unique_ptr<Block>>& blocks, Timeline* timeline) {
  // The newest block is the likeliest to be in a cache, and one of this timeline alone needs no event.
  const auto is_own = [&](const auto& block) {
    return block->timelines.empty() || (block->timelines.size() == 1 && block->timelines[0].get() == timeline);
  };
  const auto is_usable = [&](const auto& block) { return usable_by(*block, timeline); };
  auto found = std::find_if(blocks.rbegin(), blocks.rend(), is_own);
  if (found == blocks.rend()) found = std::find_if(blocks.rbegin(), blocks.rend(), is_usable);
  if (found == blocks.rend()) return nullptr;
  for (const auto& used : (*found)->timelines) {
    if (used.get() != timeline) used->precede(*timeline);
  }
  std::unique_ptr<Block> block = std::move(*found);
  blocks.erase(std::next(found).base());
  return block;
}

std::unique_ptr<Block> CachingAllocator::take_new(std::size_t capacity) {
  if (system_.overcommits && stats_.reserved > 2 * highest_use_ + int64_t{256 * kMebibyte}) free_cached();
  auto block = std::make_unique<Block>();
  block->capacity = capacity;
  block->base = system_.allocate(capacity);
  if (block->base == nullptr) {
    free_cached();
    block->base = system_.allocate(capacity);
  }
  if (block->base == nullptr) {
    throw OutOfMemory(fmt::format("out of memory on {}: needs {} bytes more, with {} in use and {} reserved",
                                  system_.device, capacity, stats_.in_use, stats_.reserved));
  }
  stats_.reserved += static_cast<int64_t>(capacity);
  return block;
}

const Timeline* CachingAllocator::note_use(Block& block) {
  if (!system_.current_timeline) return nullptr;
  std::shared_ptr<Timeline> timeline = system_.current_timeline();
  const std::lock_guard lock(mutex_);
  if (std::ranges::find(block.timelines, timeline) != block.timelines.end()) return timeline.get();
  // A weight outlives many guards and graphs; it need not remember those whose work is over.
  std::erase_if(block.timelines, [](const auto& used) { return used->finished(); });
  return block.timelines.emplace_back(std::move(timeline)).get();
}

void CachingAllocator::follow_users(const Block& block) {
  if (!system_.current_timeline) return;
  const std::shared_ptr<Timeline> timeline = system_.current_timeline();
  const std::lock_guard lock(mutex_);
  for (const auto& used : block.timelines) {
    if (used != timeline && used->can_precede(timeline.get())) used->precede(*timeline);
  }
}

void CachingAllocator::release(std::unique_ptr<Block> block) {
  const std::lock_guard lock(mutex_);
  stats_.in_use -= held(*block);
  cached_[block->capacity].push_back(std::move(block));
  if (!caching_) free_cached();
}

void CachingAllocator::free_cached() {
  // Freeing waits for the device, which would end a capture.
  if (system_.current_timeline && system_.current_timeline()->is_capture()) return;
  for (auto& [capacity, blocks] : cached_) {
    std::erase_if(blocks, [&](const auto& block) {
      if (!usable_by(*block, nullptr)) return false;
      system_.free(block->base);
      stats_.reserved -= static_cast<int64_t>(block->capacity);
      return true;
    });
  }
  std::erase_if(cached_, [](const auto& size_class) { return size_class.second.empty(); });
}

void CachingAllocator::empty_cache() {
  const std::lock_guard lock(mutex_);
  free_cached();
}

void CachingAllocator::borrow_from(std::function<Handle(std::size_t)> lender) {
  lender_ = std::move(lender);
  system_.current_timeline = {};
}

MemoryStats CachingAllocator::stats() const {
  const std::lock_guard lock(mutex_);
  return stats_;
}

void CachingAllocator::reset_peak() {
  const std::lock_guard lock(mutex_);
  stats_.peak = stats_.in_use;
}

void CachingAllocator::inspect(const Inspector* inspector) {
  const std::lock_guard lock(mutex_);
  inspector_ = inspector;
}

}  // namespace norma::backend
