#pragma once

#include <fmt/core.h>

#include <exception>
#include <span>
#include <string>
#include <string_view>
#include <utility>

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

bool is_utf8(std::string_view text);

// Users' text with control characters and invalid UTF-8 escaped, so that it is safe to print.
std::string printable(std::string_view text);
// The same in quotes, without the secrets of a URL, and cut short if it is very long.
std::string quote(std::string_view text);
// "'a', 'b' and 3 more".
std::string quote_some(std::span<const std::string> texts);

}  // namespace sparsesync
