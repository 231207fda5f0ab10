#include "cuda/cudnn/session.hpp"

#include <cstdlib>
#include <map>

#include "cuda/cudnn/cudnn.hpp"

/// The frontend looks cuDNN's functions up in this library.
namespace cudnn_frontend {
void* cudnn_dlhandle = nullptr;
}

namespace norma::gpu::cudnn {
namespace {

const Library* load_cudnn() {
  if (std::getenv("NORMA_NO_CUDNN") != nullptr) return nullptr;
  try {
    // The frontend and cuDNN open these by name, which finds them from now on, wherever the toolkit is.
    for (const char* name : {"cudart", "nvrtc", "cublasLt"}) {
      const Library needed("cuDNN", fmt::format("lib{}.so.{}", name, CUDART_VERSION / 1000), NORMA_TOOLKIT_LIBRARY_DIR);
    }
    const Library loaded("cuDNN", fmt::format("libcudnn.so.{}", CUDNN_MAJOR), NORMA_CUDNN_LIBRARY_DIR);
    cudnn_frontend::cudnn_dlhandle = loaded.handle();
    return new Library(loaded);
  } catch (const Error&) {
    return nullptr;
  }
}

const Library* loaded_cudnn() {
  static const Library* const loaded = load_cudnn();
  return loaded;
}

constinit std::mutex session_mutex;

}  // namespace

int version() { return loaded_cudnn() != nullptr ? static_cast<int>(NORMA_CUDNN(GetVersion)()) : 0; }
const Library& library() { return *loaded_cudnn(); }

void check_cudnn(cudnnStatus_t status) {
  if (status == CUDNN_STATUS_SUCCESS) return;
  fail("cuDNN says: {}; set NORMA_NO_CUDNN=1 to do without it", NORMA_CUDNN(GetErrorString)(status));
}

Session::Session(const Queue& queue) : lock_(session_mutex) {
  static auto* const handles = new std::map<int, cudnnHandle_t>;
  cudnnHandle_t& handle = (*handles)[queue.context().device()];
  if (handle == nullptr) check_cudnn(NORMA_CUDNN(Create)(&handle));
  handle_ = handle;
  check_cudnn(NORMA_CUDNN(SetStream)(handle_, queue.stream()));
}

}  // namespace norma::gpu::cudnn
