#include "examples/apps/transcribe/transcriber.hpp"

#include <algorithm>
#include <norma/ops.hpp>
#include <numeric>
#include <utility>

#include "examples/apps/transcribe/audio.hpp"

namespace example {

using namespace norma;
using Clips = std::vector<std::span<const float>>;

namespace {

std::vector<Tensor> logits_of(const Wav2Vec2& model, const Clips& clips, std::size_t most_clips) {
  // Padding costs a CPU as much as sound does. A GPU gains more from a full batch, and has the memory for one.
  const bool on_gpu = model.device().is_cuda();
  const double shortest_share = on_gpu ? 0.5 : 0.93;
  const auto most_samples = std::size_t(model.settings().rate) * (on_gpu ? 120 : 20);

  std::vector<std::size_t> order(clips.size());
  std::iota(order.begin(), order.end(), 0);
  std::ranges::stable_sort(order, std::greater(), [&](std::size_t i) { return clips[i].size(); });
  std::vector<Tensor> logits(clips.size());
  for (std::size_t first = 0; first < order.size();) {
    Clips batch = {clips[order[first]]};
    const std::size_t longest = batch[0].size();
    while (first + batch.size() < order.size() && batch.size() < most_clips &&
           (batch.size() + 1) * longest <= most_samples) {
      const std::span<const float> next = clips[order[first + batch.size()]];
      if (double(next.size()) < shortest_share * double(longest)) break;
      batch.push_back(next);
    }
    for (const Tensor& result : model(batch)) logits[order[first++]] = result.to(Device::cpu());
  }
  return logits;
}

}  // namespace

std::string decode(const Tensor& logits, const SpeechSettings& settings) {
  std::string text;
  int64_t previous = settings.blank;
  for (const int64_t symbol : argmax(logits, 1).to_vector<int64_t>()) {
    if (symbol != std::exchange(previous, symbol) && symbol != settings.blank) text += settings.symbols[symbol];
  }
  text.erase(text.find_last_not_of(' ') + 1);
  return text.erase(0, text.find_first_not_of(' '));
}

std::vector<Transcript> transcribe(const Wav2Vec2& model, const std::vector<std::vector<float>>& recordings,
                                   std::size_t batch) {
  Clips clips;
  std::vector<std::size_t> owners;
  for (std::size_t i = 0; i < recordings.size(); ++i) {
    for (const auto& clip : cut_at_pauses(recordings[i], std::size_t(model.settings().rate) * kLongestClipSeconds)) {
      clips.push_back(clip);
      owners.push_back(i);
    }
  }
  const std::vector<Tensor> logits = logits_of(model, clips, batch);
  std::vector<Transcript> transcripts(recordings.size());
  for (std::size_t i = 0; i < clips.size(); ++i) {
    Transcript& whole = transcripts[owners[i]];
    const std::string text = decode(logits[i], model.settings());
    whole.text += whole.text.empty() || text.empty() ? text : " " + text;
    whole.logits = whole.logits.defined() ? cat({whole.logits, logits[i]}, 0) : logits[i];
  }
  return transcripts;
}

}  // namespace example
