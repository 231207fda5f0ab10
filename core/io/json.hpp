// Reading JSON as a stream of events, so that no file can make the parser build a tree.
#pragma once

#include <cstdint>
#include <nlohmann/json.hpp>
#include <string>
#include <string_view>

namespace norma::io {

using Json = nlohmann::json;

/// The base of a format's reader. Its errors give only the cause.
class JsonReader : public Json::json_sax_t {
 public:
  /// `subject` is what an error calls the text.
  explicit JsonReader(std::string_view subject) : subject_(subject) {}

  void parse(std::string text);

  bool boolean(bool /*value*/) override { return other("true or false"); }
  bool binary(Json::binary_t& /*bytes*/) override { return other("bytes"); }
  bool number_integer(std::int64_t /*number*/) override { return other("a negative number"); }
  bool number_float(double /*number*/, const std::string& /*text*/) override {
    return other("a fraction or a number that overflows");
  }
  // The parser's own message would repeat the file's bytes, however many.
  bool parse_error(std::size_t position, const std::string& /*token*/, const Json::exception& /*error*/) override {
    refuse(position);
  }

 private:
  /// Receives a value that the format has no use for. It throws, unless the value may be ignored where it is.
  virtual bool other(std::string_view got) = 0;

  void blank_control_characters(std::string& text) const;
  [[noreturn]] void refuse(std::size_t position) const;

  std::string_view subject_;
};

}  // namespace norma::io
