#pragma once

#include <dlfcn.h>

#include "common/base/error.h"

namespace paceline::cuda {

// Throws Error if the library, which `product` names for the user, lacks the function.
template <typename Function>
Function* find_function(void* library, const char* product, const char* name) {
  void* symbol = ::dlsym(library, name);
  if (symbol == nullptr) fail("this host's {} has no {}, so it is too old", product, name);
  return reinterpret_cast<Function*>(symbol);
}

}  // namespace paceline::cuda

// Declares a member that points to the function of the same name. Its struct starts with `kProduct`
// and with `library`, the handle from dlopen.
// NOLINTBEGIN(bugprone-macro-parentheses): the argument is a name
#define PACELINE_LIBRARY_FUNCTION(name) \
  decltype(::name)* name =              \
      ::paceline::cuda::find_function<decltype(::name)>(library, kProduct, #name)
// NOLINTEND(bugprone-macro-parentheses)
