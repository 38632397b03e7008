#pragma once

#include <fmt/core.h>

#include <exception>
#include <utility>

#include "base/text.h"
#include "sparsesync/error.h"

namespace sparsesync {

template <typename Kind, typename... Args>
[[noreturn, gnu::cold, gnu::noinline]] void fail(fmt::format_string<Args...> format,
                                                 Args&&... args) {
  throw Kind(fmt::format(format, std::forward<Args>(args)...));
}

// Runs `read`. Returns its error if it finds something missing or damaged, and otherwise null.
template <typename Read>
std::exception_ptr catch_damage(Read read) {
  try {
    read();
    return nullptr;
  } catch (const NotFoundError&) {
    return std::current_exception();
  } catch (const CorruptError&) {
    return std::current_exception();
  }
}

}  // namespace sparsesync
