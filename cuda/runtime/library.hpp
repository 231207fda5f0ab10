// NVIDIA's libraries are hundreds of megabytes, so they are loaded at their first use. Programs then start quickly,
// and on a machine without them.
#pragma once

#include <dlfcn.h>

#include <string>

#include "core/base/fail.hpp"

namespace norma::gpu {

/// Stays loaded until the program ends.
class Library {
 public:
  /// Looks on the library path, and then in the `folder` where the build found it. `op` is for errors.
  Library(const char* op, std::string file, const std::string& folder) : op_(op), file_(std::move(file)) {
    for (const std::string& path : {file_, folder + "/" + file_}) {
      handle_ = dlopen(path.c_str(), RTLD_NOW | RTLD_LOCAL);
      if (handle_ != nullptr) return;
    }
    fail("{}: a GPU needs {}, which is not on the library path: {}", op_, file_, dlerror());
  }

  void* handle() const { return handle_; }

  template <class Function>
  Function* find(const char* name) const {
    void* symbol = dlsym(handle_, name);
    if (symbol == nullptr) fail("{}: needs {}, which this {} does not have", op_, name, file_);
    return reinterpret_cast<Function*>(symbol);
  }

 private:
  const char* op_;
  std::string file_;
  void* handle_ = nullptr;
};

}  // namespace norma::gpu
