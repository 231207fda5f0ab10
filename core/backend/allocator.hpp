#pragma once

#include <cstddef>
#include <functional>
#include <map>
#include <memory>
#include <mutex>
#include <norma/device.hpp>
#include <optional>
#include <span>
#include <string>
#include <vector>

namespace norma::backend {

/// A sequence of work that runs in order: a stream, or one graph capture on a stream. The CPU has none.
class Timeline {
 public:
  virtual ~Timeline() = default;
  virtual bool is_capture() const = 0;
  /// Whether this timeline's work so far can be ordered before the work of `next`, or before the host's if it is null.
  virtual bool can_precede(const Timeline* next) const = 0;
  /// Orders it so, with no wait on the host.
  virtual void precede(Timeline& next) = 0;
  /// Whether all its work is done, and no more can come.
  virtual bool finished() const = 0;
};

struct Block {
  void* data = nullptr;
  std::size_t bytes = 0;
  void* base = nullptr;  // what the system returned
  std::size_t capacity = 0;
  std::vector<std::shared_ptr<Timeline>> timelines;  // where it has been used since it was handed out
};

/// The caller's memory for a job's scratch, aligned to 16 bytes. With none, scratch comes from the allocator.
using Workspace = std::optional<std::span<std::byte>>;

/// Keeps freed blocks by size class, so that a steady loop asks the system for nothing.
class NORMA_INTERNAL_API CachingAllocator {
 public:
  struct System {
    std::string device;
    std::function<void*(std::size_t)> allocate;  // null when out of memory
    std::function<void(void*)> free;
    std::function<std::shared_ptr<Timeline>()> current_timeline = {};
    bool overcommits = false;     // it fails too late to be of use, so the cache must bound itself
    std::mutex* mutex = nullptr;  // guards the cache, in place of a mutex of its own
  };

  /// Lets a test surround each new block with bytes of its own, and look at them when the block comes back.
  struct Inspector {
    static constexpr std::size_t kMargin = 256;
    std::function<void(const Block&)> handed_out, returned;
  };

  explicit CachingAllocator(System system);

  using Handle = std::unique_ptr<Block, std::function<void(Block*)>>;
  /// Throws OutOfMemory if the system refuses even after the cache has been emptied.
  Handle allocate(std::size_t bytes);
  /// Notes that the calling thread is about to queue work on the block, and returns that work's timeline, if any.
  const Timeline* note_use(Block& block);
  /// Orders the calling thread's next work after the work that other timelines have queued on the block.
  void follow_users(const Block& block);
  void empty_cache();
  /// Takes each later block from another library's allocator, which then answers for caching and for streams.
  void borrow_from(std::function<Handle(std::size_t)> lender);

  MemoryStats stats() const;
  void reset_peak();
  /// `inspector` must outlive the blocks that are handed out until it is replaced by null.
  void inspect(const Inspector* inspector);

 private:
  static std::unique_ptr<Block> take_cached(std::vector<std::unique_ptr<Block>>& blocks, Timeline* timeline);
  std::unique_ptr<Block> take_new(std::size_t capacity);
  void release(std::unique_ptr<Block> block);
  void free_cached();

  System system_;
  std::function<Handle(std::size_t)> lender_;
  bool caching_;
  std::mutex own_mutex_;
  std::mutex& mutex_ = system_.mutex != nullptr ? *system_.mutex : own_mutex_;
  std::map<std::size_t, std::vector<std::unique_ptr<Block>>> cached_;
  MemoryStats stats_{};
  std::int64_t highest_use_ = 0;  // the peak, but never reset
  const Inspector* inspector_ = nullptr;
};

}  // namespace norma::backend
