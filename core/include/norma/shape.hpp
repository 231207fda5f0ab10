#pragma once

#include <array>
#include <concepts>
#include <cstdint>
#include <iosfwd>
#include <norma/export.hpp>
#include <vector>

namespace norma {

inline constexpr int kMaxRank = 8;

/// Up to eight axes, stored inline. Negative axes count from the end, everywhere.
class NORMA_API Shape {
 public:
  template <std::integral... Sizes>
  Shape(Sizes... sizes) {  // {}, 768, {n, v.size()}
    (push_back(static_cast<std::int64_t>(sizes)), ...);
  }
  Shape(const std::vector<std::int64_t>& sizes) : Shape(sizes.data(), sizes.data() + sizes.size()) {}
  template <std::same_as<std::int64_t> Size>  // a template, so that {0, 0} is never two null pointers
  Shape(const Size* first, const Size* last) {
    for (; first != last; ++first) push_back(*first);
  }

  std::int64_t operator[](int axis) const;
  int rank() const { return rank_; }
  /// Throws if a size is negative or the product overflows.
  std::int64_t numel() const;
  const std::int64_t* begin() const { return sizes_.data(); }
  const std::int64_t* end() const { return sizes_.data() + rank_; }
  bool operator==(const Shape&) const = default;

  void push_back(std::int64_t size);
  /// This shape with another size on one axis.
  Shape with(int axis, std::int64_t size) const;

 private:
  std::array<std::int64_t, kMaxRank> sizes_{};
  int rank_ = 0;
};

NORMA_API std::ostream& operator<<(std::ostream& out, const Shape& shape);

class Axes {
 public:
  template <std::integral... Rest>
  Axes(int first, Rest... rest) : axes_{first, static_cast<int>(rest)...} {}  // 1, {0, -1}
  Axes(const std::vector<int>& axes) : axes_(axes) {}                         // NOLINT(modernize-pass-by-value)

  int size() const { return static_cast<int>(axes_.size()); }
  const int* begin() const { return axes_.data(); }
  const int* end() const { return axes_.data() + axes_.size(); }

 private:
  std::vector<int> axes_;
};

}  // namespace norma
