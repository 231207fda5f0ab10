// Data past one of these is refused before memory is allocated for it. docs/apps/data.md lists them.
#pragma once

#include <cstdint>

namespace example {

inline constexpr std::int64_t kMaxSampleBytes = std::int64_t{8} << 30;  // an IDX file, or all samples as a tensor
inline constexpr std::int64_t kMaxClasses = 10'000;

inline constexpr std::int64_t kGzipAllowance = 64 << 20;  // bytes that any gzip file may unpack to
inline constexpr std::int64_t kMaxGzipRatio = 200;

inline constexpr std::int64_t kMaxCsvBytes = std::int64_t{2} << 30;
inline constexpr std::int64_t kMaxColumns = 200'000;

inline constexpr std::int64_t kMaxFolderEntries = 10'000'000;
inline constexpr std::int64_t kMaxImagePixels = 1 << 28;
inline constexpr std::int64_t kMaxImageSide = 65'535;
inline constexpr std::int64_t kMaxImageSize = 4096;  // the side that images are resized to

}  // namespace example
