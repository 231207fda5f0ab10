#include <norma/paths.hpp>

#include "core/base/trace.hpp"

namespace norma {
namespace {

constinit thread_local std::string_view latest_path;

}  // namespace

void backend::note_path(std::string_view path) { latest_path = path; }
std::string_view last_path() { return latest_path; }

}  // namespace norma
