#include "examples/apps/transcribe/audio.hpp"

#include <fmt/core.h>
#include <mpg123.h>
#include <samplerate.h>
#include <sndfile.h>
#include <sys/mman.h>

#include <algorithm>
#include <cerrno>
#include <cmath>
#include <cstring>
#include <memory>
#include <numeric>

#include "examples/apps/transcribe/audio_parts.hpp"

namespace example {
namespace {

using SoundFile = std::unique_ptr<SNDFILE, int (*)(SNDFILE*)>;

/// Joins the parts of a recording, each with its own rate and channels, into one channel at one rate. Memory grows
/// with what the file holds, and not with what its header claims.
class Mixer {
 public:
  Mixer(std::filesystem::path file, int rate) : path(std::move(file)), rate_(rate) {}

  void start_part(int rate, int channels) {
    end_part();
    part_rate_ = rate;
    channels_ = channels;
    if (src_is_valid_ratio(ratio()) != 0) return;
    refuse_audio(path,
                 fmt::format("has {} samples a second, but needs a rate within a factor of 256 of {}", rate, rate_));
  }

  void require_room(std::int64_t frames) const {
    const std::int64_t most = std::int64_t{kMostHours} * 3600 * std::min(part_rate_, 48000);
    if (static_cast<double>(frames) + static_cast<double>(done_.size()) / ratio() <= static_cast<double>(most)) return;
    refuse_audio(path, fmt::format("has over {} samples in a channel, but needs at most that", most));
  }

  void add(const float* frames, std::int64_t count) {
    for (const float* frame = frames; frame != frames + count * channels_; frame += channels_) {
      part_.push_back(static_cast<float>(std::accumulate(frame, frame + channels_, 0.0) / channels_));
      if (std::isfinite(part_.back())) continue;
      refuse_audio(path, fmt::format("has {} at sample {}, but needs numbers", part_.back(), part_.size()));
    }
    require_room(std::ssize(part_));
  }

  std::vector<float> finish() {
    end_part();
    return std::move(done_);
  }

  const std::filesystem::path path;

 private:
  double ratio() const { return static_cast<double>(rate_) / part_rate_; }

  void end_part() {
    if (part_.empty()) return;
    if (part_rate_ != rate_) resample();
    if (done_.empty()) done_.swap(part_);
    done_.insert(done_.end(), part_.begin(), part_.end());
    part_.clear();
  }

  void resample() {
    std::vector<float> resampled(static_cast<std::size_t>(static_cast<double>(part_.size()) * ratio()) + 1);
    SRC_DATA job{.data_in = part_.data(),
                 .data_out = resampled.data(),
                 .input_frames = std::ssize(part_),
                 .output_frames = std::ssize(resampled),
                 .src_ratio = ratio()};
    if (const int error = src_simple(&job, SRC_SINC_MEDIUM_QUALITY, 1)) {
      refuse_audio(path, fmt::format("cannot be resampled: {}", src_strerror(error)));
    }
    resampled.resize(job.output_frames_gen);
    part_ = std::move(resampled);
  }

  int rate_, part_rate_ = 1, channels_ = 1;
  std::vector<float> done_, part_;
};

void require_frames(const Mixer& mixer, std::int64_t found, std::int64_t counted) {
  if (found >= counted) return;
  refuse_incomplete(mixer.path, fmt::format("it has {} of the {} samples that its header counts", found, counted));
}

/// Returns the number of frames.
sf_count_t decode_sound(SNDFILE* file, const SF_INFO& info, Mixer& mixer) {
  if (file == nullptr) refuse_audio(mixer.path, fmt::format("cannot be read as audio: {}", sf_strerror(nullptr)));
  mixer.start_part(info.samplerate, info.channels);
  const bool counted = info.seekable != 0 && info.frames != SF_COUNT_MAX;
  if (counted) mixer.require_room(info.frames);
  constexpr sf_count_t kBlock = 4096;
  std::vector<float> block(kBlock * info.channels);
  sf_count_t found = 0;
  for (sf_count_t frames = 1; frames > 0 && found < info.frames; found += frames) {
    // Asking for no more than the count keeps the decoder out of a tag at the end. Each read clears the last error.
    frames = sf_readf_float(file, block.data(), std::min(kBlock, info.frames - found));
    if (sf_error(file) != SF_ERR_NO_ERROR) refuse_incomplete(mixer.path, fmt::format("{:?}", sf_strerror(file)));
    mixer.add(block.data(), frames);
  }
  // The other formats' counts come from the size of the file, or from time stamps.
  if (counted && (info.format & SF_FORMAT_TYPEMASK) == SF_FORMAT_FLAC) require_frames(mixer, found, info.frames);
  return found;
}

void decode_part(std::string_view bytes, Mixer& mixer) {
  struct Cursor {
    std::string_view bytes;
    sf_count_t at = 0;
  } cursor{bytes};
  SF_VIRTUAL_IO io{};
  io.get_filelen = [](void* user) -> sf_count_t { return std::ssize(static_cast<Cursor*>(user)->bytes); };
  io.tell = [](void* user) { return static_cast<Cursor*>(user)->at; };
  io.seek = [](sf_count_t offset, int from, void* user) -> sf_count_t {
    Cursor& self = *static_cast<Cursor*>(user);
    const sf_count_t to = offset + (from == SEEK_SET ? 0 : from == SEEK_CUR ? self.at : std::ssize(self.bytes));
    return to < 0 ? -1 : self.at = to;
  };
  io.read = [](void* into, sf_count_t count, void* user) -> sf_count_t {
    Cursor& self = *static_cast<Cursor*>(user);
    if (self.at >= std::ssize(self.bytes)) return 0;
    const auto got = static_cast<sf_count_t>(self.bytes.copy(static_cast<char*>(into), count, self.at));
    self.at += got;
    return got;
  };
  SF_INFO info{};
  const SoundFile file(sf_open_virtual(&io, SFM_READ, &info, &cursor), sf_close);
  decode_sound(file.get(), info, mixer);
}

/// libsndfile uses this decoder too, but stops it at the length of the first recording, or at an estimate of that.
void decode_mp3(std::string_view bytes, Mixer& mixer) {
  const std::unique_ptr<mpg123_handle, void (*)(mpg123_handle*)> owner(mpg123_new(nullptr, nullptr), mpg123_delete);
  mpg123_handle* decoder = owner.get();
  if (decoder == nullptr) throw std::bad_alloc();
  mpg123_param(decoder, MPG123_ADD_FLAGS, MPG123_QUIET | MPG123_FORCE_FLOAT, 0);
  mpg123_param(decoder, MPG123_RESYNC_LIMIT, -1, 0);  // tags of any size may stand between two recordings
  mpg123_open_feed(decoder);  // so it has no file size, and gives a length only if a header does
  std::vector<float> block(1 << 14);
  std::int64_t found = 0, counted = 0;
  int channels = 1;
  for (int status = MPG123_NEED_MORE; status != MPG123_NEED_MORE || !bytes.empty();) {
    const std::string_view piece = bytes.substr(0, status == MPG123_NEED_MORE ? 1 << 16 : 0);
    bytes.remove_prefix(piece.size());
    std::size_t size = 0;
    status = mpg123_decode(decoder, reinterpret_cast<const unsigned char*>(piece.data()), piece.size(),
                           reinterpret_cast<unsigned char*>(block.data()), block.size() * sizeof(float), &size);
    const auto frames = static_cast<std::int64_t>(size / sizeof(float) / channels);
    if (frames > 0) mixer.add(block.data(), frames);
    found += frames;
    if (status == MPG123_NEW_FORMAT) {
      long rate = 0;
      mpg123_getformat(decoder, &rate, &channels, nullptr);
      mixer.start_part(static_cast<int>(rate), channels);
      // Encoders differ in whether they count the frame that holds the header, and a frame has up to 1152 samples.
      if (found == 0) counted = mpg123_length(decoder) - 1152;
    } else if (status != MPG123_OK && status != MPG123_NEED_MORE) {
      refuse_incomplete(mixer.path, fmt::format("{:?}", mpg123_strerror(decoder)));
    }
  }
  require_frames(mixer, found, counted);
}

/// The bytes of a file. A change to them does not reach the file.
class Mapping {
 public:
  explicit Mapping(const std::filesystem::path& path) : size_(file_size(path)) {
    const std::unique_ptr<FILE, int (*)(FILE*)> file(std::fopen(path.c_str(), "rb"), std::fclose);
    if (file) data_ = mmap(nullptr, size_, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_NORESERVE, fileno(file.get()), 0);
    if (data_ != MAP_FAILED) return;
    if (errno == ENOMEM) throw std::bad_alloc();
    refuse_audio(path, fmt::format("cannot be read: {}", std::strerror(errno)));
  }
  ~Mapping() { munmap(data_, size_); }
  Mapping(const Mapping&) = delete;
  Mapping& operator=(const Mapping&) = delete;

  std::span<char> span() const { return {static_cast<char*>(data_), size_}; }
  std::string_view view() const { return {static_cast<char*>(data_), size_}; }

 private:
  std::size_t size_;
  void* data_ = MAP_FAILED;
};

void decode_file(Mixer& mixer) {
  const std::filesystem::path& path = mixer.path;
  SF_INFO info{};
  const SoundFile file(sf_open(path.c_str(), SFM_READ, &info), sf_close);
  std::error_code error;
  if (!is_regular_file(path, error) || is_empty(path, error)) {
    decode_sound(file.get(), info, mixer);
    return;
  }
  const Mapping bytes(path);
  const int type = file ? info.format & SF_FORMAT_TYPEMASK : 0;
  if (type == SF_FORMAT_MPEG) return decode_mp3(bytes.view(), mixer);
  AudioParts parts;
  if (type == SF_FORMAT_FLAC) parts = flac_parts(bytes.view());
  if (type == SF_FORMAT_OGG) parts = ogg_parts(path, bytes.view());
  if (bytes.view().starts_with("RIFF")) parts = wav_parts(path, bytes.span());
  for (const std::string_view part : parts) decode_part(part, mixer);
  constexpr std::size_t kLongestHeader = 8192;
  if (parts.empty() && decode_sound(file.get(), info, mixer) == 0 && bytes.view().size() > kLongestHeader) {
    refuse_incomplete(path, fmt::format("it has {} bytes, but its header counts no samples", bytes.view().size()));
  }
}

}  // namespace

std::vector<float> read_audio(const std::filesystem::path& path, int rate) try {
  Mixer mixer(path, rate);
  decode_file(mixer);
  return mixer.finish();
} catch (const std::bad_alloc&) {
  refuse_audio(path, "cannot be read: out of memory. Free some memory, or split the recording");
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
