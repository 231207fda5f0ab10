// Writes audio files for the tests.
#pragma once

extern "C" {
#include <libavcodec/avcodec.h>
#include <libavformat/avformat.h>
}

#include "tests/support/folder.hpp"
#include "tests/support/test.hpp"

namespace recording {

/// By FFmpeg's names.
struct Format {
  std::string container, encoder;
  AVSampleFormat samples = AV_SAMPLE_FMT_S16;
  std::string options;
};

inline const Format kFloatWav = {"wav", "pcm_f32le", AV_SAMPLE_FMT_FLT}, kFlac = {"flac", "flac"};

/// `sound` is [samples] or [samples, channels], from -1 to 1.
inline void write_audio(const fs::path& path, const Tensor& sound, int rate, const Format& format = kFloatWav) {
  av_log_set_level(AV_LOG_QUIET);
  const int channels = sound.rank() == 2 ? static_cast<int>(sound.size(1)) : 1;
  AVCodecContext* encoder = avcodec_alloc_context3(avcodec_find_encoder_by_name(format.encoder.c_str()));
  encoder->sample_fmt = format.samples;
  encoder->sample_rate = rate;
  encoder->flags |= AV_CODEC_FLAG_GLOBAL_HEADER;
  av_channel_layout_default(&encoder->ch_layout, channels);
  REQUIRE(avcodec_open2(encoder, nullptr, nullptr) == 0);
  AVFormatContext* file = nullptr;
  REQUIRE(avformat_alloc_output_context2(&file, nullptr, format.container.c_str(), path.c_str()) == 0);
  AVStream* stream = avformat_new_stream(file, nullptr);
  avcodec_parameters_from_context(stream->codecpar, encoder);
  AVDictionary* options = nullptr;
  av_dict_parse_string(&options, format.options.c_str(), "=", ",", 0);
  REQUIRE(avio_open(&file->pb, path.c_str(), AVIO_FLAG_WRITE) == 0);
  REQUIRE(avformat_write_header(file, &options) >= 0);

  AVPacket* packet = av_packet_alloc();
  const auto encode = [&](const AVFrame* frame) {
    avcodec_send_frame(encoder, frame);
    while (avcodec_receive_packet(encoder, packet) == 0) {
      av_packet_rescale_ts(packet, {1, rate}, stream->time_base);
      av_interleaved_write_frame(file, packet);
    }
  };
  const std::vector<float> samples = sound.to_vector<float>();
  const int64_t step = encoder->frame_size > 0 ? encoder->frame_size : 1024;
  for (int64_t first = 0; first < sound.size(0); first += step) {
    AVFrame* frame = av_frame_alloc();
    frame->pts = first;
    frame->nb_samples = static_cast<int>(std::min(step, sound.size(0) - first));
    frame->format = format.samples;
    frame->ch_layout = encoder->ch_layout;
    av_frame_get_buffer(frame, 0);
    for (int i = 0; i < frame->nb_samples * channels; ++i) {
      const float x = samples[first * channels + i];
      if (format.samples == AV_SAMPLE_FMT_S16) reinterpret_cast<short*>(frame->data[0])[i] = short(x * 32767);
      if (format.samples == AV_SAMPLE_FMT_FLT) reinterpret_cast<float*>(frame->data[0])[i] = x;
      if (format.samples == AV_SAMPLE_FMT_FLTP) reinterpret_cast<float*>(frame->data[i % channels])[i / channels] = x;
    }
    encode(frame);
    av_frame_free(&frame);
  }
  encode(nullptr);
  REQUIRE(av_write_trailer(file) == 0);
  av_packet_free(&packet);
  av_dict_free(&options);
  avio_closep(&file->pb);
  avformat_free_context(file);
  avcodec_free_context(&encoder);
}

}  // namespace recording
