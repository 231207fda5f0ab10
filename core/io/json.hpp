// JSON from a file that may be damaged or hostile. The errors give only the cause, and call the text `subject`.
#pragma once

#include <nlohmann/json.hpp>
#include <string>
#include <string_view>

namespace norma::io {

using Json = nlohmann::json;

/// Throws if the text has more values or levels than `parse_json` takes. It turns tabs and line breaks into spaces.
void screen_json(std::string_view subject, std::string& text);
/// Throws unless the text is JSON within the limits, in which no object has a key twice.
Json parse_json(std::string_view subject, std::string text);
/// What a message calls a value that is out of place, such as "a list".
std::string_view kind_of(const Json& value);

}  // namespace norma::io
