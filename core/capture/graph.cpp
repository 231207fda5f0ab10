// A Graph's first call runs the body as it is, which shows its device and creates any state that is made at its first
// use. On a GPU, the second call captures the body, and later ones replay it. Under other settings, it starts again.
#include <algorithm>
#include <norma/autograd.hpp>
#include <norma/graph.hpp>
#include <optional>
#include <utility>

#include "core/autograd/scopes.hpp"
#include "core/tensor/capture_record.hpp"

namespace norma {
namespace detail {

/// What a body finds on the host that changes its work.
struct BodySettings {
  bool still_hold() const {
    return autocast == scope_state().autocast && tf32 == gpu::is_tf32_allowed() &&
           std::ranges::all_of(modes, [](const auto& mode) { return *mode.first == mode.second; });
  }
  std::optional<DType> autocast = scope_state().autocast;
  bool tf32 = gpu::is_tf32_allowed();
  CaptureRecord::Modes modes;
};

class GraphImpl {
 public:
  explicit GraphImpl(std::function<void()> body) : body_(std::move(body)) {}

  void call() {
    const NoGrad hidden;  // a replay could not tell an outer tape
    // Inside another graph, the body is a part of that one.
    if (CaptureRecord::current() != nullptr || (gpu_ && backend::backend_of(*gpu_).is_capturing())) return body_();
    if (!gpu_ || !settings_.still_hold()) return warm_up();
    replay_ ? replay() : capture();
  }

 private:
  void run_noted_in(CaptureRecord& capture_record) {
    settings_ = {};
    const Setting watched = capture_record.watch();
    body_();
    settings_.modes = capture_record.modes();
  }

  void warm_up() {
    gpu_.reset();
    replay_ = nullptr;
    record_ = {};
    CaptureRecord capture_record;
    run_noted_in(capture_record);
    for (const Device device : capture_record.devices()) {
      if (device.is_cuda()) gpu_ = device;
    }
  }

  void capture() {
    backend::backend_of(*gpu_).follow_default_stream();  // which no operation can do inside the capture
    CaptureRecord capture_record;
    std::function<void()> replay = backend::backend_of(*gpu_).capture([&] { run_noted_in(capture_record); });
    capture_record.finish();
    for (const Device device : capture_record.devices()) {
      if (device == *gpu_) continue;
      fail("Graph: the body works on {}, but a replay needs all its tensors on {}", device, *gpu_);
    }
    if (capture_record.dropped_an_input()) {
      fail(
          "Graph: the body replaces a tensor that it reads, as `total = total + x` does, but a replay needs the same "
          "tensors each time; use total.copy_from(total + x)");
    }
    replay_ = std::move(replay);
    record_ = std::move(capture_record);
  }

  void replay() const {
    if (record_.is_stale()) {
      fail(
          "Graph: a tensor of the body has a new buffer, as after Module::to, but a replay needs the captured one; "
          "make a new Graph");
    }
    // A first gradient is stored and a later one is added, so the captured work is right only from the same start.
    if (!record_.finds_its_grads()) return body_();
    if (record_.uses_borrowed_memory()) backend::backend_of(*gpu_).follow_default_stream();
    record_.round_again();
    replay_();
    record_.repeat_effects();
  }

  std::function<void()> body_;
  std::optional<Device> gpu_;
  BodySettings settings_;
  std::function<void()> replay_;
  CaptureRecord record_;
};

}  // namespace detail

Graph::Graph(std::function<void()> body) {
  if (!body) fail("Graph: got an empty function, but needs a body");
  impl_ = std::make_unique<detail::GraphImpl>(std::move(body));
}

Graph::Graph(Graph&&) noexcept = default;
Graph& Graph::operator=(Graph&&) noexcept = default;
Graph::~Graph() = default;

void Graph::operator()() {
  if (!impl_) fail("Graph: got one that has been moved from, but needs one with a body");
  impl_->call();
}

}  // namespace norma
