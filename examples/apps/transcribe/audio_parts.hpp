// libsndfile reads the first recording in a file, as far as its header says, and is silent about the rest. These
// functions find each recording in the bytes of a file, and refuse a file that has lost some of its bytes.
#pragma once

#include <filesystem>
#include <span>
#include <string_view>
#include <vector>

namespace example {

using AudioParts = std::vector<std::string_view>;

AudioParts flac_parts(std::string_view bytes);
AudioParts ogg_parts(const std::filesystem::path& path, std::string_view bytes);
/// Also corrects, in `bytes`, a length that the recorder did not come back to write.
AudioParts wav_parts(const std::filesystem::path& path, std::span<char> bytes);

/// Throws a norma::Error that starts with the file's name.
[[noreturn]] void refuse_audio(const std::filesystem::path& path, std::string_view cause);
/// For a file that lacks some of its recording.
[[noreturn]] void refuse_incomplete(const std::filesystem::path& path, std::string_view sign);

}  // namespace example
