// Takes the place of cuda/ in a build without CUDA.
#include "core/backend/backend.hpp"
#include "core/base/fail.hpp"
#include "core/base/trace.hpp"

namespace norma {
namespace {
constexpr const char* kNoCuda = "needs a GPU, but this build of Norma has no CUDA";
}  // namespace

backend::Backend& backend::cuda_backend(int index) { fail("cuda:{}: {}", index, kNoCuda); }

backend::Trace::Trace(std::string_view /*name*/) {}
backend::Trace::~Trace() = default;

int gpu::device_count() { return 0; }
void gpu::allow_tf32(bool /*on*/) {}
bool gpu::is_tf32_allowed() { return false; }
void* gpu::current_stream(Device /*device*/) { fail("current_stream: {}", kNoCuda); }
gpu::StreamGuard::StreamGuard(void* /*stream*/) { fail("StreamGuard: {}", kNoCuda); }
gpu::StreamGuard::StreamGuard(void* stream, Unordered /*tag*/) : StreamGuard(stream) {}
gpu::StreamGuard::~StreamGuard() = default;

}  // namespace norma
