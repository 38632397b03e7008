#pragma once

#include <dlfcn.h>

#include "base/fail.h"

namespace sparsesync::cuda {

// A function of a shared library that is opened at run time, so that nothing links against CUDA.
template <typename Signature>
struct Symbol;

template <typename Result, typename... Arguments>
struct Symbol<Result(Arguments...)> {
  // Throws UnsupportedError if the library lacks it, unless it is optional.
  Symbol(void* library, const char* symbol, bool is_optional = false)
      : name(symbol), function(reinterpret_cast<Result (*)(Arguments...)>(::dlsym(library, name))) {
    if (function != nullptr || is_optional) return;
    fail<UnsupportedError>("this installation of CUDA is too old to have {}", name);
  }

  Result operator()(Arguments... arguments) const { return function(arguments...); }

  const char* name;
  Result (*function)(Arguments...);
};

}  // namespace sparsesync::cuda
