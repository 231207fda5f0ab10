#pragma once

#include <filesystem>
#include <span>
#include <vector>

namespace example {

inline constexpr int kMostHours = 6;

/// The mean of the file's channels, at `rate` samples a second. An error names the file and the cause.
std::vector<float> read_audio(const std::filesystem::path& path, int rate);

/// Clips of at most `longest` samples. Each cut is at the quietest place in the last third of its clip.
std::vector<std::span<const float>> cut_at_pauses(std::span<const float> samples, std::size_t longest);

}  // namespace example
