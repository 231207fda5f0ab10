// Recordings that are joined, cut off or unfinished lose no speech in silence.
#include "examples/apps/transcribe/audio.hpp"

#include <unistd.h>

#include <numbers>

#include "tests/examples/recording.hpp"

using namespace recording;

namespace {

const Format kWav = {"wav", "pcm_s16le"}, kRf64 = {"wav", "pcm_s16le", AV_SAMPLE_FMT_S16, "rf64=always"},
             kW64 = {"w64", "pcm_s16le"}, kAiff = {"aiff", "pcm_s16be"}, kAu = {"au", "pcm_s16be"},
             kCaf = {"caf", "pcm_s16be"}, kVorbis = {"ogg", "libvorbis", AV_SAMPLE_FMT_FLTP},
             kOpus = {"ogg", "libopus"}, kMp3 = {"mp3", "libmp3lame", AV_SAMPLE_FMT_FLTP},
             kM4a = {"ipod", "aac", AV_SAMPLE_FMT_FLTP, "movflags=faststart"};

struct Studio : TemporaryFolder {
  /// The bytes of a file with two seconds of a tone.
  std::string record(const Format& format, double loudness = 0.5, int rate = 16000, int channels = 1) const {
    const Tensor tone = sin(arange(int64_t{2} * rate, {DType::f64}) * (2 * std::numbers::pi * 440 / rate)) * loudness;
    write_audio(path / "take", tone.reshape({-1, 1}).expand({tone.numel(), channels}), rate, format);
    return contents(path / "take");
  }

  std::vector<float> play(const std::string& bytes) const {
    write(path / "tape", bytes);
    return example::read_audio(path / "tape", 16000);
  }
};

double loudest(const std::vector<float>& samples, int first, int last) {
  return *std::max_element(&samples.at(first), &samples.at(last));
}

}  // namespace

CPU_TEST("audio: each format is read whole, also with a tag at its end, and is refused if it is cut off") {
  const Studio studio;
  for (const Format& format : {kWav, kRf64, kW64, kAiff, kAu, kCaf, kFlac, kVorbis, kOpus, kMp3, kM4a}) {
    CAPTURE(format.container + " " + format.encoder + " " + format.options);
    const std::string whole = studio.record(format);
    const std::vector<float> samples = studio.play(whole);
    CHECK(samples.size() == (format.encoder == "aac" ? 32768 : 32000));  // which fills its last frame
    CHECK(std::abs(loudest(samples, 8000, 24000) - 0.5) < 0.05);
    if (format.container != "au") CHECK(studio.play(whole + "TAG" + std::string(125, 'x')) == samples);
    CHECK_ERROR(studio.play(whole.substr(0, whole.size() * 4 / 5)), "is cut off or damaged");
  }
  // At the end of a packet or a frame, the decoder notices nothing. Each FLAC frame starts with these bytes.
  const std::string wav = studio.record(kWav), flac = studio.record(kFlac, 0);
  CHECK_ERROR(studio.play(wav.substr(0, wav.find("data") + 8 + 8192)), "bytes that its header counts");
  CHECK_ERROR(studio.play(flac.substr(0, flac.rfind("\xff\xf8"))), "of the 2.00 s that its header counts");
}

CPU_TEST("audio: a damaged frame or page is refused") {
  const Studio studio;
  for (const Format& format : {kFlac, kOpus}) {
    std::string bytes = studio.record(format);
    CHECK_ERROR(studio.play(bytes.replace(bytes.size() * 4 / 5, 20, 20, 'x')), "is cut off or damaged");
  }
}

CPU_TEST("audio: joined files are read to their end, or refused") {
  const Studio studio;
  for (const Format& format : {kFlac, kVorbis, kOpus, kMp3}) {
    CAPTURE(format.encoder);
    const std::string first = studio.record(format, 0.2);
    std::vector seconds = {studio.record(format, 0.6)};
    if (format.encoder != "flac") seconds.push_back(studio.record(format, 0.6, 24000, 2));
    for (const std::string& second : seconds) {
      const std::vector<float> both = studio.play(first + second);
      // Only the first is trimmed of the silence that its encoder added.
      CHECK(std::abs(std::ssize(both) - 66000) <= 2000);
      CHECK(std::abs(loudest(both, 8000, 24000) - 0.2) < 0.05);
      CHECK(std::abs(loudest(both, 40000, 60000) - 0.6) < 0.05);
    }
  }
  CHECK_ERROR(studio.play(studio.record(kFlac) + studio.record(kFlac, 0.5, 24000, 2)), "is cut off or damaged");
  for (const Format& format : {kWav, kRf64, kW64, kAiff}) {
    CHECK_ERROR(studio.play(studio.record(format) + studio.record(format)), "more bytes than its header counts");
  }
  for (const Format& format : {kM4a, kCaf}) {
    CHECK_ERROR(studio.play(studio.record(format) + studio.record(format)), "as joined files do");
  }
}

CPU_TEST("audio: a header that lacks the length does not shorten the recording") {
  const Studio studio;
  const std::string wav = studio.record(kWav);
  const std::vector<float> samples = studio.play(wav);
  const auto with_size = [&](std::uint32_t data, std::uint32_t file) {
    std::string bytes = wav;
    for (int i = 0; i < 4; ++i) {
      bytes[4 + i] = static_cast<char>(file >> 8 * i);
      bytes[wav.find("data") + 4 + i] = static_cast<char>(data >> 8 * i);
    }
    return bytes;
  };
  for (const std::uint32_t data : {0U, 64044U, 0x7ffff000U, 0xffffffffU}) {
    for (const std::uint32_t file : {0U, 8U, data + 36}) CHECK(studio.play(with_size(data, file)) == samples);
  }
  for (const std::uint32_t file : {0U, 8U, 20036U}) {
    CHECK_ERROR(studio.play(with_size(20000, file)), "44000 more bytes than its header counts");
  }
  CHECK(studio.play(wav + "ID3" + std::string(9000, 'x')) == samples);

  const std::string flac = studio.record(kFlac), uncounted = std::string(flac).replace(22, 4, 4, '\0');
  CHECK(studio.play(uncounted + "TAG" + std::string(125, 'x')) == studio.play(flac));
  CHECK(studio.play(studio.record(kAu).replace(8, 4, 4, '\0')) == samples);
  std::string mp3 = studio.record(kMp3);
  CHECK(studio.play(mp3.replace(mp3.find("Info"), 4, 4, '\0')).size() >= 32000);
}

CPU_TEST("audio: a name is that of a file or a pipe, and never a URL") {
  const Studio studio;
  const std::string flac = studio.record(kFlac), take = studio.path / "take";
  CHECK_ERROR(example::read_audio("concat:" + take, 16000), "No such file");

  std::array<int, 2> ends{};
  REQUIRE(pipe(ends.data()) == 0);
  REQUIRE(::write(ends[1], flac.data(), flac.size()) == std::ssize(flac));  // which fits into the pipe
  close(ends[1]);
  CHECK(example::read_audio(fmt::format("/dev/fd/{}", ends[0]), 16000) == studio.play(flac));
  close(ends[0]);
}

CPU_TEST("audio: a recording past a limit is refused") {
  const Studio studio;
  write_audio(studio.path / "slow", zeros(100), 10);
  CHECK_ERROR(example::read_audio(studio.path / "slow", 16000), "one within a factor of 256 of 16000");
  CHECK_ERROR(studio.play(studio.record(kFlac).replace(22, 1, "\x7f")), "lasts over 6 hours");
}
