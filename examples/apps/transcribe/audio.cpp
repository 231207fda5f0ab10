#include "examples/apps/transcribe/audio.hpp"

#include <fmt/core.h>

extern "C" {
#include <libavcodec/avcodec.h>
#include <libavformat/avformat.h>
#include <libavutil/intreadwrite.h>
#include <libswresample/swresample.h>
}

#include <algorithm>
#include <array>
#include <cmath>
#include <memory>
#include <norma/error.hpp>
#include <numeric>
#include <optional>
#include <utility>

namespace example {
namespace {

using std::int64_t;

/// FFmpeg's functions free an object through the address of its pointer.
template <class T, auto Free>
struct Freeing {
  void operator()(T* object) const { Free(&object); }
};
template <class T, auto Free>
using Owner = std::unique_ptr<T, Freeing<T, Free>>;

/// read_audio puts the name of the file before the message.
template <class... Args>
void require(bool holds, fmt::format_string<Args...> message, Args&&... args) {
  if (!holds) throw norma::Error(fmt::format(message, std::forward<Args>(args)...));
}

int check(int status, std::string_view failure = "cannot be read as audio") {
  if (status == AVERROR(ENOMEM)) throw std::bad_alloc();
  if (status == AVERROR_EOF) failure = "is cut off or damaged";
  std::array<char, AV_ERROR_MAX_STRING_SIZE> cause{};
  require(status >= 0, "{}: {}", failure, status < 0 ? av_make_error_string(cause.data(), cause.size(), status) : "");
  return status;
}

template <class T>
T* allocated(T* object) {
  return object != nullptr ? object : throw std::bad_alloc();
}

void require_whole(bool whole, std::string_view sign) {
  require(whole, "is cut off or damaged: {}. Copy it again, or convert what is left of it to a new file", sign);
}

void require_short(double seconds) {
  require(seconds <= kMostHours * 3600, "lasts over {} hours. Split it", kMostHours);
}

/// Joins frames, each with its own rate and channels, into one channel at one rate.
class Mixer {
 public:
  explicit Mixer(int rate) : rate_(rate) {}

  void add(const AVFrame& frame) {
    const std::array form = {frame.sample_rate, frame.ch_layout.nb_channels, frame.format};
    if (form != std::exchange(form_, form)) start(frame.sample_rate, frame.ch_layout.nb_channels, frame.format);
    require_short(seconds += static_cast<double>(frame.nb_samples) / frame.sample_rate);
    convert(const_cast<const std::uint8_t**>(frame.extended_data), frame.nb_samples);
  }

  /// With no input, it takes what the resampler still holds.
  void convert(const std::uint8_t** input = nullptr, int count = 0) {
    if (!resampler_) return;
    const auto done = std::ssize(samples);
    const int room = check(swr_get_out_samples(resampler_.get(), count));
    samples.resize(done + room);
    auto* output = reinterpret_cast<std::uint8_t*>(samples.data() + done);
    samples.resize(done + check(swr_convert(resampler_.get(), &output, room, input, count)));
    for (auto i = done; i < std::ssize(samples); ++i) {
      require(std::isfinite(samples[i]), "has {} at sample {}, but needs numbers", samples[i], i + 1);
    }
  }

  std::vector<float> samples;
  double seconds = 0;

 private:
  void start(int rate, int channels, int format) {
    convert();
    require(rate / 256 <= rate_ && rate > rate_ / 256, "has a rate of {}, but needs one within a factor of 256 of {}",
            rate, rate_);
    require(channels <= 64, "has {} channels, but needs at most 64", channels);
    AVChannelLayout mono{AV_CHANNEL_ORDER_UNSPEC, 1}, all{AV_CHANNEL_ORDER_UNSPEC, channels};
    SwrContext* made = nullptr;
    check(swr_alloc_set_opts2(&made, &mono, AV_SAMPLE_FMT_FLT, rate_, &all, AVSampleFormat(format), rate, 0, nullptr));
    resampler_.reset(made);
    check(swr_set_matrix(made, std::vector(channels, 1.0 / channels).data(), channels));
    check(swr_init(made));
  }

  int rate_;
  std::array<int, 3> form_{};
  Owner<SwrContext, swr_free> resampler_;
};

/// Padded with zeros past the end of the file.
std::string bytes_at(AVIOContext* file, int64_t offset, int count) {
  std::string bytes(count, '\0');
  if (avio_seek(file, offset, SEEK_SET) >= 0) avio_read(file, reinterpret_cast<unsigned char*>(bytes.data()), count);
  return bytes;
}

/// The size of the file as a header of WAV, AIFF, RF64 or W64 states it. FFmpeg is silent when it is wrong. A program
/// that writes to a pipe cannot know the size, and claims nothing or about the most that fits, for which this gives 0.
std::optional<int64_t> stated_size(const std::string& head) {
  const auto known = [](std::uint64_t size, std::uint64_t most) { return size < most ? int64_t(size) : 0; };
  if (head.starts_with("RIFF")) return known(AV_RL32(&head[4]), 0x7f000000);
  if (head.starts_with("RIFX") || head.starts_with("FORM")) return known(AV_RB32(&head[4]), 0x7f000000);
  if (head.starts_with("RF64") || head.starts_with("riff"))
    return known(AV_RL64(&head[head[1] == 'F' ? 20 : 16]), 1LL << 60);
  return {};
}

/// `end` is that of the last packet. The margins are for programs that miscount the header, and for short tags.
void check_size(AVIOContext* file, int64_t stated, int64_t end) {
  const int64_t size = avio_size(file), read = std::max(stated, end);
  require_whole(stated <= size + 64, fmt::format("it has {} of the {} bytes that its header counts", size, stated));
  require(size <= read + 4096 || bytes_at(file, read, 12).find("ID3") != std::string::npos,
          "has {} more bytes than its header counts, as joined files and unfinished recordings do. Give the files one "
          "by one, or repair it with `sox --ignore-length`",
          size - read);
}

/// An Ogg file states no length, and FFmpeg drops a last page that is not whole. A page has 27 bytes that end in the
/// number of its segments, then the size of each, and then the segments.
void check_ogg_pages(AVIOContext* file, int64_t page) {
  for (std::string head; (head = bytes_at(file, page, 27)).starts_with("OggS");) {
    for (const unsigned char size : bytes_at(file, page + 27, head.back() & 0xff)) page += 1 + size;
    require_whole((page += 27) <= avio_size(file), "its last page is not whole");
  }
}

/// Returns false if the packet is faulty and gave nothing. With no packet, it takes what the decoder still holds.
bool decode_packet(AVCodecContext& decoder, const AVPacket* packet, Mixer& mixer) {
  const Owner<AVFrame, av_frame_free> frame(allocated(av_frame_alloc()));
  const double before = mixer.seconds;
  int status = avcodec_send_packet(&decoder, packet);
  while (status >= 0 && (status = avcodec_receive_frame(&decoder, frame.get())) >= 0) mixer.add(*frame);
  if (status == AVERROR(ENOMEM)) throw std::bad_alloc();
  // MP3 and Opus files that were joined have tags between their frames, which their decoders report as faults.
  return status == AVERROR(EAGAIN) || status == AVERROR_EOF || mixer.seconds > before ||
         decoder.codec_id == AV_CODEC_ID_MP3 || decoder.codec_id == AV_CODEC_ID_OPUS;
}

std::vector<float> decode_file(AVIOContext* file, int rate) {
  const std::string head = bytes_at(file, 0, 28);
  const std::optional<int64_t> stated = stated_size(head);
  check(static_cast<int>(avio_seek(file, 0, SEEK_SET)));
  AVFormatContext* format = allocated(avformat_alloc_context());
  format->pb = file;
  format->protocol_whitelist = allocated(av_strdup("none"));  // so that a playlist can open no other file and no URL
  check(avformat_open_input(&format, "", nullptr, nullptr));  // with a name, FFmpeg would guess the rate of raw samples
  const Owner<AVFormatContext, avformat_close_input> owner(format);
  check(avformat_find_stream_info(format, nullptr));
  const AVCodec* codec = nullptr;
  const AVStream& stream = *format->streams[check(av_find_best_stream(format, AVMEDIA_TYPE_AUDIO, -1, -1, &codec, 0))];
  const Owner<AVCodecContext, avcodec_free_context> decoder(allocated(avcodec_alloc_context3(codec)));
  check(avcodec_parameters_to_context(decoder.get(), stream.codecpar));
  decoder->pkt_timebase = stream.time_base;
  decoder->err_recognition = AV_EF_CRCCHECK | AV_EF_EXPLODE;
  check(avcodec_open2(decoder.get(), codec, nullptr));

  const bool has_length = format->duration_estimation_method == AVFMT_DURATION_FROM_STREAM && stated != 0;
  const double promised = has_length ? static_cast<double>(format->duration) / AV_TIME_BASE : 0;
  require_short(promised);

  Mixer mixer(rate);
  const Owner<AVPacket, av_packet_free> packet(allocated(av_packet_alloc()));
  int64_t last_start = 0, last_end = 0;
  double reached = 0;  // by any stream, since a video states the length of its longest
  for (int status = 0; (status = av_read_frame(format, packet.get())) != AVERROR_EOF; av_packet_unref(packet.get())) {
    check(status, "is cut off or damaged");
    const double tick = av_q2d(format->streams[packet->stream_index]->time_base);
    reached = std::max(reached, (static_cast<double>(packet->pts) + static_cast<double>(packet->duration)) * tick);
    if (packet->stream_index != stream.index || packet->size == 0) continue;
    if (packet->pos >= 0) last_start = packet->pos, last_end = packet->pos + packet->size;
    if (stated && packet->size == 1) continue;  // which SoX counts, though it only pads the samples to an even size
    // The last packet of a WAV file of unknown size is short, and so is marked as corrupt.
    const bool is_sound =
        (stated || (packet->flags & AV_PKT_FLAG_CORRUPT) == 0) && decode_packet(*decoder, packet.get(), mixer);
    if (!is_sound) require_whole(false, fmt::format("it cannot be decoded after {:.2f} s", mixer.seconds));
  }
  decode_packet(*decoder, nullptr, mixer);
  mixer.convert();

  if (avio_size(file) > 0) {  // a pipe has no size
    if (stated) check_size(file, *stated, last_end);
    check_ogg_pages(file, last_start);
    require(last_end == 0 || bytes_at(file, last_end, 1 << 22).find(head.substr(0, 8)) == std::string::npos,
            "starts again after {:.2f} s, as joined files do. Give the files one by one", mixer.seconds);
  }
  // Lossy encoders count the silence with which they pad a recording.
  const double margin = (avcodec_descriptor_get(codec->id)->props & AV_CODEC_PROP_LOSSLESS) != 0 ? 0.002 : 0.3;
  require_whole(format->nb_streams > 1 ? reached >= promised - 1 : mixer.seconds >= promised - margin,
                fmt::format("it has {:.2f} of the {:.2f} s that its header counts", mixer.seconds, promised));
  return std::move(mixer.samples);
}

}  // namespace

std::vector<float> read_audio(const std::filesystem::path& path, int rate) try {
  av_log_set_level(AV_LOG_QUIET);
  AVIOContext* file = nullptr;
  check(avio_open(&file, ("file:" + path.string()).c_str(), AVIO_FLAG_READ));  // no name is then taken for a URL
  return decode_file(Owner<AVIOContext, avio_closep>(file).get(), rate);
} catch (const norma::Error& error) {
  throw norma::Error(fmt::format("{:?} {}", path.string(), error.what()));
} catch (const std::bad_alloc&) {
  throw norma::Error(
      fmt::format("{:?} cannot be read: out of memory. Free some memory, or split the recording", path.string()));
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
