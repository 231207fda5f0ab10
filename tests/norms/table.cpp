#include "tests/norms/table.hpp"

#include "tests/support/test.hpp"

namespace checks {
namespace {

using Cases = std::vector<NormCase>;

void add_row_variants(Cases& cases, Kind kind) {
  for (const bool fused : {false, true}) {
    const std::size_t first = cases.size();
    cases.insert(cases.end(),
                 {{kind, {5, 24}},
                  {kind, {2, 3, 4, 5}, 2},
                  {kind, {3, 7}, 2},
                  {.kind = kind, .shape = {3, 17}, .weight = false},
                  {.kind = kind, .shape = {3, 17}, .bias = false},
                  {.kind = kind, .shape = {3, 17}, .weight = false, .bias = false},
                  {.kind = kind, .shape = {3, 16}, .eps = 0.1, .weight_offset = 1},
                  {.kind = kind, .shape = {5, 19}, .memory_efficient = true},
                  {.kind = kind, .shape = {3, 16}, .weight_offset = 1, .memory_efficient = true},
                  {.kind = kind, .shape = {3, 9}, .weight = false, .bias = false, .memory_efficient = true},
                  {.kind = kind, .shape = {4, 12}, .frozen = 1},
                  {.kind = kind, .shape = {4, 12}, .frozen = 2},
                  {.kind = kind, .shape = {4, 12}, .frozen = 6},
                  {.kind = kind, .shape = {4, 12}, .frozen = 9}});
    for (std::size_t i = first; fused && i < cases.size(); ++i) cases[i].residual = DType::f32;
  }
  cases.push_back({.kind = kind, .shape = {4, 12}, .residual = DType::f32, .uses_out = false});
  cases.push_back({.kind = kind, .shape = {4, 12}, .residual = DType::f32, .uses_sum = false});
}

void add_group_variants(Cases& cases) {
  for (unsigned flags = 0; flags < 16; ++flags) {
    NormCase c{.kind = Kind::group,
               .channels_last = (flags & 1) != 0,
               .silu = (flags & 2) != 0,
               .masked = (flags & 4) != 0,
               .zero_padding = (flags & 8) != 0};
    const auto add = [&](int64_t samples, int64_t channels, const Shape& spatial, int groups) -> NormCase& {
      c.shape = c.channels_last ? Shape(samples) : Shape(samples, channels);
      for (const int64_t size : spatial) c.shape.push_back(size);
      if (c.channels_last) c.shape.push_back(channels);
      c.arg = groups;
      return cases.emplace_back(c);
    };
    add(5, 12, {}, 3);
    add(4, 6, 7, 1);
    add(4, 8, 7, 8);
    add(3, 16, {2, 3}, 4).frozen = 1;
    add(2, 4, {2, 3, 2}, 2).bias = false;
    add(2, 4, 300, 2).frozen = 2;
    NormCase& plain = add(3, 6, 5, 2);
    plain.weight = plain.bias = false;
  }
}

/// x, parameters, result and residual in dtypes of their own.
void add_mixes(Cases& cases) {
  for (const DType dtype : kFloats) {
    for (const DType other : kFloats) {
      if (other == dtype) continue;
      for (NormCase c : layouts(dtype, 40, 3)) {
        c.parameter_dtype = other;
        cases.push_back(c);
        if (c.kind == Kind::group || c.kind == Kind::weight) continue;
        c.out_dtype = other;
        cases.push_back(c);
        if (!c.residual) continue;
        c.residual = other;
        cases.push_back(c);
        c.out_dtype = {};
        cases.push_back(c);
      }
    }
  }
}

}  // namespace

Cases variants(DType dtype) {
  Cases cases;
  add_row_variants(cases, Kind::layer);
  add_row_variants(cases, Kind::rms);
  add_group_variants(cases);
  for (const int axis : {0, 1, -1}) {
    for (const Kind kind : {Kind::l2, Kind::normalize, Kind::weight}) {
      cases.push_back({kind, {3, 5, 8}, axis});
      cases.push_back({kind, {4, 3, 3}, axis});
    }
    cases.push_back({.kind = Kind::normalize, .shape = {6, 4, 4}, .arg = axis, .eps = 2});  // some below the clamp
    cases.push_back({.kind = Kind::l2, .shape = {6, 4, 4}, .arg = axis, .eps = 2});
    cases.push_back({.kind = Kind::weight, .shape = {3, 4, 5}, .arg = axis, .frozen = 1});
    cases.push_back({.kind = Kind::weight, .shape = {3, 4, 5}, .arg = axis, .frozen = 2});
  }
  cases.push_back({Kind::weight, {3, 4, 5}, kWholeTensor});
  for (NormCase& c : cases) {
    c.dtype = dtype;
    if (c.residual) c.residual = dtype;
  }
  return cases;
}

Cases layouts(DType dtype, int64_t width, int64_t samples) {
  const int64_t third = (width + 2) / 3;
  Cases cases = {
      {Kind::layer, {samples, width}},
      {Kind::rms, {samples, width}},
      {.kind = Kind::layer, .shape = {samples, width}, .residual = dtype, .memory_efficient = true},
      {.kind = Kind::rms, .shape = {samples, width}, .residual = dtype},
      {Kind::l2, {samples, width}, -1},
      {Kind::normalize, {samples, width, 3}, 1},
      {Kind::weight, {samples, width}, 0},
      {Kind::weight, {width, 8}, 1},
      {Kind::weight, {3, samples, third}, 1},
      {Kind::group, {samples, 6, third}, 2},
      {.kind = Kind::group, .shape = {samples, 2, width}, .arg = 2, .masked = true},
      {.kind = Kind::group, .shape = {samples, 3, third}, .arg = 1, .silu = true, .masked = true, .zero_padding = true},
      {.kind = Kind::group, .shape = {samples, (width + 3) / 4, 8}, .arg = 2, .channels_last = true, .silu = true},
      {.kind = Kind::group, .shape = {samples, third, 6}, .arg = 2, .channels_last = true, .masked = true},
      {.kind = Kind::group, .shape = {samples, 3, third}, .arg = 1, .channels_last = true}};
  for (NormCase& c : cases) c.dtype = dtype;
  return cases;
}

const Cases& table() {
  static const Cases all = [] {
    Cases cases;
    const auto append = [&](const Cases& more) { cases.insert(cases.end(), more.begin(), more.end()); };
    for (const DType dtype : kFloats) append(variants(dtype));
    add_mixes(cases);
    // Strategies change at powers of two and at three times those, in elements, positions or samples.
    std::size_t turn = 0;
    for (int64_t power = 1; power <= 1 << 16; power *= 2) {
      for (const int64_t width : {power - 1, power, power + 1, 3 * power / 2, 3 * power / 2 + 1}) {
        append(layouts(kFloats[turn++ % 4], width, width > 4096 ? 2 : 9));
      }
    }
    for (const int64_t samples : {0, 1, 7, 8, 31, 33, 257, 4100}) append(layouts(kFloats[turn++ % 4], 33, samples));
    for (const DType dtype : kFloats) {
      for (NormCase c : layouts(dtype, 1500, 3)) {
        for (const double mean : {100, 10000}) {
          c.mean = mean;
          cases.push_back(c);
        }
      }
    }
    return cases;
  }();
  return all;
}

}  // namespace checks
