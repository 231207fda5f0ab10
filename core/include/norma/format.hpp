// Formatters that let the fmt library print a DType, a Device, a Shape or a Tensor.
//
// They print what `operator<<` prints. A program that includes this header links fmt itself.
#pragma once

#include <fmt/format.h>
#include <fmt/ostream.h>
#include <fmt/ranges.h>

#include <norma/tensor.hpp>

// A Shape has begin() and end(), so fmt/ranges.h would offer a second formatter.
template <class Char>
struct fmt::is_range<norma::Shape, Char> : std::false_type {};

template <>
struct fmt::formatter<norma::DType> : fmt::ostream_formatter {};
template <>
struct fmt::formatter<norma::Device> : fmt::ostream_formatter {};
template <>
struct fmt::formatter<norma::Shape> : fmt::ostream_formatter {};
template <>
struct fmt::formatter<norma::Tensor> : fmt::ostream_formatter {};
