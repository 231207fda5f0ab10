#include "examples/apps/transcribe/audio_parts.hpp"

#include <fmt/core.h>
#include <ogg/ogg.h>

#include <algorithm>
#include <cstdint>
#include <memory>
#include <norma/error.hpp>

namespace example {
namespace {

using namespace std::string_view_literals;

constexpr std::size_t kChunkHead = 8;  // of a WAV file's chunk: a name of four letters, and the size of the rest

AudioParts split_at(std::string_view bytes, const std::vector<std::size_t>& starts) {
  AudioParts parts;
  parts.reserve(starts.size());
  for (std::size_t i = 0; i < starts.size(); ++i) {
    parts.push_back(bytes.substr(starts[i], i + 1 < starts.size() ? starts[i + 1] - starts[i] : bytes.size()));
  }
  return parts;
}

std::size_t chunk_size(std::string_view chunk) {
  std::size_t size = 0;
  for (std::size_t i = kChunkHead; i-- > 4;) size = size << 8 | static_cast<unsigned char>(chunk[i]);
  return size;
}

bool starts_with_chunk(std::string_view bytes) {
  return bytes.size() >= kChunkHead && chunk_size(bytes) <= bytes.size() &&
         std::ranges::all_of(bytes.substr(0, 4), [](char c) { return c >= ' ' && c <= '~'; });
}

/// Whether what follows the samples that a header counts is more samples, and not a chunk, a tag or padding.
bool holds_samples(std::string_view rest) {
  const auto is_other = [](std::string_view bytes) {
    return starts_with_chunk(bytes) || bytes.starts_with("ID3") || bytes.starts_with("TAG") ||
           bytes.starts_with("APETAGEX");
  };
  // A chunk of odd size should be followed by one byte of padding, but is not always.
  return rest.size() > kChunkHead && !is_other(rest) && !is_other(rest.substr(1)) &&
         rest.find_first_not_of('\0') != rest.npos;
}

void check_wav_length(const std::filesystem::path& path, std::span<char> wav) {
  // A program that writes to a pipe cannot know the length, and claims about 2 or 4 GiB.
  constexpr std::size_t kUnknownLength = 0x7fff0000;
  const std::string_view bytes(wav.data(), wav.size());
  for (std::size_t at = 12; at + kChunkHead <= bytes.size();) {
    const std::size_t size = chunk_size(bytes.substr(at)), held = bytes.size() - at - kChunkHead;
    if (bytes.substr(at, 4) != "data") {
      at += kChunkHead + size + size % 2;
      continue;
    }
    // Some programs count the header among the samples.
    if (size > bytes.size() && size < kUnknownLength) {
      refuse_incomplete(path, fmt::format("it has {} of the {} bytes of samples that its header counts", held, size));
    }
    if (size < held && holds_samples(bytes.substr(at + kChunkHead + size))) {
      if (held > UINT32_MAX) refuse_audio(path, "has more samples than a WAV header can count. Save it as FLAC");
      for (std::size_t i = 0; i < 4; ++i) wav[at + 4 + i] = static_cast<char>(held >> 8 * i);
    }
    return;
  }
}

}  // namespace

AudioParts flac_parts(std::string_view bytes) {
  // With no count of samples in the header, the decoder would take an ID3v1 tag at the end for a damaged frame.
  constexpr std::size_t kTagSize = 128;
  if (bytes.size() > kTagSize && bytes.substr(bytes.size() - kTagSize, 3) == "TAG") bytes.remove_suffix(kTagSize);
  std::vector<std::size_t> starts;
  // The signature is followed by the head of a block of 34 bytes, which may be marked as the last block.
  for (std::size_t at = bytes.find("fLaC"); at != bytes.npos; at = bytes.find("fLaC", at + 1)) {
    const std::string_view head = bytes.substr(at + 4, 4);
    if (head == "\0\0\0\x22"sv || head == "\x80\0\0\x22"sv) starts.push_back(at);
  }
  return starts.empty() ? AudioParts{bytes} : split_at(bytes, starts);
}

AudioParts ogg_parts(const std::filesystem::path& path, std::string_view bytes) {
  ogg_sync_state sync;
  ogg_sync_init(&sync);
  const std::unique_ptr<ogg_sync_state, int (*)(ogg_sync_state*)> owner(&sync, ogg_sync_clear);
  std::vector<std::size_t> starts = {0};
  std::size_t at = 0, page_end = 0;
  bool among_first_pages = true;  // streams that play together have all their first pages in a row
  const auto refuse_page = [&] { refuse_incomplete(path, fmt::format("its page at byte {} is not whole", page_end)); };
  for (std::string_view unread = bytes;;) {
    ogg_page page;
    const long size = ogg_sync_pageseek(&sync, &page);  // negative for bytes that are no page with a right checksum
    if (size > 0) {
      const bool first = ogg_page_bos(&page) != 0;
      if (at > page_end && (!first || bytes.substr(page_end, 4) == "OggS")) refuse_page();
      if (first && !among_first_pages) starts.push_back(at);
      among_first_pages = first;
      page_end = at + size;
    } else if (size == 0) {
      if (unread.empty()) break;
      const std::string_view piece = unread.substr(0, 1 << 16);
      char* buffer = ogg_sync_buffer(&sync, std::ssize(piece));
      if (buffer == nullptr) throw std::bad_alloc();
      std::ranges::copy(piece, buffer);
      ogg_sync_wrote(&sync, std::ssize(piece));
      unread.remove_prefix(piece.size());
    }
    at += std::abs(size);
  }
  // Other bytes at the end are a tag. The mark on a stream's last page proves nothing, since some programs omit it.
  if (bytes.substr(page_end, 4) == "OggS") refuse_page();
  return split_at(bytes, starts);
}

AudioParts wav_parts(const std::filesystem::path& path, std::span<char> bytes) {
  const std::string_view all(bytes.data(), bytes.size());
  std::vector<std::size_t> starts = {0};
  for (std::size_t at = all.find("RIFF", 1); at != all.npos; at = all.find("RIFF", at + 1)) {
    if (at + 12 <= all.size() && all.substr(at + kChunkHead, 4) == "WAVE") starts.push_back(at);
  }
  AudioParts parts = split_at(all, starts);
  for (std::size_t i = 0; i < parts.size(); ++i) check_wav_length(path, bytes.subspan(starts[i], parts[i].size()));
  return parts;
}

void refuse_audio(const std::filesystem::path& path, std::string_view cause) {
  throw norma::Error(fmt::format("{:?} {}", path.string(), cause));
}

void refuse_incomplete(const std::filesystem::path& path, std::string_view sign) {
  refuse_audio(path, fmt::format("is cut off or damaged: {}. Copy it again, or convert what is left of it to a new "
                                 "file",
                                 sign));
}

}  // namespace example
