#include "examples/apps/transcribe/audio.hpp"

#include <fmt/core.h>
#include <samplerate.h>
#include <sndfile.h>

#include <algorithm>
#include <cmath>
#include <memory>
#include <norma/error.hpp>
#include <numeric>

namespace example {
namespace {

[[noreturn]] void refuse(const std::filesystem::path& path, std::string_view cause) {
  throw norma::Error(fmt::format("{:?} {}", path.string(), cause));
}

/// Memory grows with what the file holds, and not with what its header claims.
std::vector<float> read_mono(const std::filesystem::path& path, SNDFILE* file, const SF_INFO& info) {
  constexpr sf_count_t kBlock = 4096;
  std::vector<float> mono, block(kBlock * info.channels);
  const sf_count_t most = sf_count_t{kMostHours} * 3600 * std::min(info.samplerate, 48000);
  const std::string too_long = fmt::format("has over {} samples in a channel, but needs at most that", most);
  if (info.seekable != 0 && info.frames > most && info.frames != SF_COUNT_MAX) refuse(path, too_long);
  while (const sf_count_t frames = sf_readf_float(file, block.data(), kBlock)) {
    for (auto frame = block.begin(); frame != block.begin() + frames * info.channels; frame += info.channels) {
      mono.push_back(static_cast<float>(std::accumulate(frame, frame + info.channels, 0.0) / info.channels));
      if (!std::isfinite(mono.back()))
        refuse(path, fmt::format("has {} at sample {}, but needs numbers", mono.back(), mono.size()));
    }
    if (std::ssize(mono) > most) refuse(path, too_long);
  }
  if (sf_error(file) != SF_ERR_NO_ERROR) refuse(path, fmt::format("is damaged: {}", sf_strerror(file)));
  return mono;
}

}  // namespace

std::vector<float> read_audio(const std::filesystem::path& path, int rate) {
  SF_INFO info{};
  const std::unique_ptr<SNDFILE, int (*)(SNDFILE*)> file(sf_open(path.c_str(), SFM_READ, &info), sf_close);
  if (!file) refuse(path, fmt::format("cannot be read as audio: {}", sf_strerror(nullptr)));
  const double ratio = static_cast<double>(rate) / info.samplerate;
  if (src_is_valid_ratio(ratio) == 0) {
    refuse(path, fmt::format("has {} samples a second, but needs a rate within a factor of 256 of {}", info.samplerate,
                             rate));
  }
  std::vector<float> mono = read_mono(path, file.get(), info);
  if (info.samplerate == rate || mono.empty()) return mono;

  std::vector<float> resampled(static_cast<std::size_t>(static_cast<double>(mono.size()) * ratio) + 1);
  SRC_DATA job{.data_in = mono.data(),
               .data_out = resampled.data(),
               .input_frames = std::ssize(mono),
               .output_frames = std::ssize(resampled),
               .src_ratio = ratio};
  if (const int error = src_simple(&job, SRC_SINC_MEDIUM_QUALITY, 1)) {
    refuse(path, fmt::format("cannot be resampled: {}", src_strerror(error)));
  }
  resampled.resize(job.output_frames_gen);
  return resampled;
}

std::vector<std::span<const float>> cut_at_pauses(std::span<const float> samples, std::size_t longest) {
  const std::size_t pause = std::max<std::size_t>(longest / 200, 1);
  std::vector<std::span<const float>> clips;
  while (samples.size() > longest) {
    std::pair<double, std::size_t> quietest(INFINITY, longest);
    for (std::size_t start = longest - longest / 3; start + pause <= longest; start += (pause + 3) / 4) {
      const auto part = samples.subspan(start, pause);
      quietest =
          std::min(quietest, {std::inner_product(part.begin(), part.end(), part.begin(), 0.0), start + pause / 2});
    }
    clips.push_back(samples.first(quietest.second));
    samples = samples.subspan(quietest.second);
  }
  clips.push_back(samples);
  return clips;
}

}  // namespace example
