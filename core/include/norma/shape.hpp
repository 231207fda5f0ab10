// The sizes of a tensor, and lists of axes.
#pragma once

#include <array>
#include <concepts>
#include <cstdint>
#include <iosfwd>
#include <norma/export.hpp>
#include <vector>

namespace norma {

/// The largest number of axes that a tensor can have.
inline constexpr int kMaxRank = 8;

/// The sizes of up to `kMaxRank` axes, stored inline. Here and everywhere in Norma, a negative axis counts from the
/// end, and an axis that is out of range throws Error.
class NORMA_API Shape {
 public:
  /// Takes integers of any types, as in `768` or `{n, v.size()}`. `{}` is the shape of a scalar.
  template <std::integral... Sizes>
  Shape(Sizes... sizes) {
    (push_back(static_cast<std::int64_t>(sizes)), ...);
  }
  /// Takes the sizes from a vector.
  Shape(const std::vector<std::int64_t>& sizes) : Shape(sizes.data(), sizes.data() + sizes.size()) {}
  /// Takes the sizes from `first` up to `last`.
  template <std::same_as<std::int64_t> Size>  // a template, so that {0, 0} is never two null pointers
  Shape(const Size* first, const Size* last) {
    for (; first != last; ++first) push_back(*first);
  }

  /// The size of one axis.
  std::int64_t operator[](int axis) const;
  /// The number of axes.
  int rank() const { return rank_; }
  /// The product of the sizes, which is 1 for a scalar. Throws Error if a size is negative or the product overflows.
  std::int64_t numel() const;
  /// Points to the first size.
  const std::int64_t* begin() const { return sizes_.data(); }
  /// Points past the last size.
  const std::int64_t* end() const { return sizes_.data() + rank_; }
  /// Whether both have the same rank and sizes.
  bool operator==(const Shape&) const = default;

  /// Appends an axis. Throws Error if there are `kMaxRank` already.
  void push_back(std::int64_t size);
  /// A copy of this shape with another size on one axis.
  Shape with(int axis, std::int64_t size) const;

 private:
  std::array<std::int64_t, kMaxRank> sizes_{};
  int rank_ = 0;
};

/// Prints the sizes, as in `[2, 3]`.
NORMA_API std::ostream& operator<<(std::ostream& out, const Shape& shape);

/// A list of axes, for a reduction or a permutation.
class Axes {
 public:
  /// Takes one axis or several, as in `1` or `{0, -1}`.
  template <std::integral... Rest>
  Axes(int first, Rest... rest) : axes_{first, static_cast<int>(rest)...} {}
  /// A number is no axis, so `max(x, 0.5)` does not compile. `ops::clamp` sets a bound.
  template <std::floating_point Number>
  Axes(Number axis) = delete;
  /// Takes the axes from a vector, which may be empty.
  Axes(const std::vector<int>& axes) : axes_(axes) {}  // NOLINT(modernize-pass-by-value)

  /// The number of axes in the list.
  int size() const { return static_cast<int>(axes_.size()); }
  /// Points to the first axis.
  const int* begin() const { return axes_.data(); }
  /// Points past the last axis.
  const int* end() const { return axes_.data() + axes_.size(); }

 private:
  std::vector<int> axes_;
};

}  // namespace norma
