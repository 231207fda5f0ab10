// Recordings that are joined, cut off or unfinished lose no speech in silence.
#include "examples/apps/transcribe/audio.hpp"

#include <sndfile.h>

#include <numbers>

#include "tests/support/folder.hpp"
#include "tests/support/test.hpp"

namespace {

constexpr int kWav = SF_FORMAT_WAV | SF_FORMAT_PCM_16, kFlac = SF_FORMAT_FLAC | SF_FORMAT_PCM_16;
constexpr int kVorbis = SF_FORMAT_OGG | SF_FORMAT_VORBIS, kOpus = SF_FORMAT_OGG | SF_FORMAT_OPUS;
constexpr int kMp3 = SF_FORMAT_MPEG | SF_FORMAT_MPEG_LAYER_III;

struct Studio : TemporaryFolder {
  /// The bytes of a file with two seconds of a tone.
  std::string record(int format, double loudness = 0.5, int rate = 16000, int channels = 1) const {
    const Tensor tone = sin(arange(int64_t{2} * rate, {DType::f64}) * (2 * std::numbers::pi * 440 / rate)) * loudness;
    SF_INFO info{.samplerate = rate, .channels = channels, .format = format};
    SNDFILE* file = sf_open((path / "take").c_str(), SFM_WRITE, &info);
    REQUIRE(file != nullptr);
    const std::vector<float> frames = tone.reshape({-1, 1}).expand({tone.numel(), channels}).to_vector<float>();
    sf_writef_float(file, frames.data(), tone.numel());
    sf_close(file);
    return contents(path / "take");
  }

  std::vector<float> play(const std::string& bytes) const {
    write(path / "tape", bytes);
    return example::read_audio(path / "tape", 16000);
  }
};

}  // namespace

CPU_TEST("audio: joined files are read to their end, whatever the rate and the channels of each") {
  const Studio studio;
  for (const int format : {kWav, kFlac, kVorbis, kOpus, kMp3}) {
    CAPTURE(format);
    const std::string first = studio.record(format, 0.2);
    CHECK(studio.play(first).size() == 32000);
    for (const std::string& second : {studio.record(format, 0.6), studio.record(format, 0.6, 24000, 2)}) {
      const std::vector<float> both = studio.play(first + second);
      // Only the first MP3 is trimmed of the silence that its encoder added.
      REQUIRE(both.size() >= 63999);
      CHECK(both.size() <= (format == kMp3 ? 68000 : 64001));
      CHECK(std::abs(*std::max_element(&both[8000], &both[24000]) - 0.2) < 0.05);
      CHECK(std::abs(*std::max_element(&both[40000], &both[60000]) - 0.6) < 0.05);
    }
  }
}

CPU_TEST("audio: a file that is cut off or damaged is refused, and one with a tag at its end is not") {
  const Studio studio;
  for (const int format : {kWav, kFlac, kVorbis, kOpus, kMp3}) {
    CAPTURE(format);
    const std::string whole = studio.record(format), cut = whole.substr(0, whole.size() * 4 / 5);
    CHECK_ERROR(studio.play(cut), "is cut off or damaged");
    CHECK(studio.play(whole + "TAG" + std::string(125, 'x')) == studio.play(whole));
    if (format == kMp3) continue;  // its frames have no order and no checksum
    CHECK_ERROR(studio.play(cut + whole), "is cut off or damaged");
    if (format == kWav) continue;
    CHECK_ERROR(studio.play(std::string(whole).replace(cut.size(), 20, 20, 'x')), "is cut off or damaged");
  }
  // Between two frames, the FLAC decoder notices nothing. Each frame starts with these bytes.
  const std::string flac = studio.record(kFlac, 0);
  CHECK_ERROR(studio.play(flac.substr(0, flac.rfind("\xff\xf8"))), "of the 32000 samples that its header counts");
}

CPU_TEST("audio: a header that lacks the length does not shorten the recording") {
  const Studio studio;
  const std::string wav = studio.record(kWav);
  const std::vector<float> samples = studio.play(wav);
  const auto with_sizes = [&](std::uint32_t file, std::uint32_t data) {
    std::string bytes = wav;
    for (int i = 0; i < 4; ++i) {
      bytes[4 + i] = static_cast<char>(file >> 8 * i);
      bytes[40 + i] = static_cast<char>(data >> 8 * i);
    }
    return bytes;
  };
  for (const std::uint32_t data : {0U, 2U, 20000U, 64044U, 0x7ffff000U, 0xffffffffU}) {
    for (const std::uint32_t file : {0U, 8U, data + 36}) CHECK(studio.play(with_sizes(file, data)) == samples);
  }
  CHECK(studio.play(wav + std::string("note\x10\0\0\0", 8) + std::string(16, 'x')) == samples);
  CHECK(studio.play(wav + std::string(500, '\0')) == samples);

  const std::string flac = studio.record(kFlac), uncounted = std::string(flac).replace(22, 4, 4, '\0');
  CHECK(studio.play(uncounted + "TAG" + std::string(125, 'x')) == studio.play(flac));
  std::string au = studio.record(SF_FORMAT_AU | SF_FORMAT_PCM_16);
  CHECK_ERROR(studio.play(au.replace(8, 4, 4, '\0')), "its header counts no samples");
  std::string mp3 = studio.record(kMp3);
  CHECK(studio.play(mp3.replace(mp3.find("Xing"), 4, 4, '\0')).size() >= 32000);
}
