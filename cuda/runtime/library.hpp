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

  /// Null if the library has no such function.
  template <class Function>
  Function* try_find(const char* name) const {
    return reinterpret_cast<Function*>(dlsym(handle_, name));
  }

  template <class Function>
  Function* find(const char* name) const {
    Function* function = try_find<Function>(name);
    if (function == nullptr) fail("{}: needs {}, which this {} does not have", op_, name, file_);
    return function;
  }

 private:
  const char* op_;
  std::string file_;
  void* handle_ = nullptr;
};

}  // namespace norma::gpu
