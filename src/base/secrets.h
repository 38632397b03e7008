#pragma once

#include <optional>
#include <string>
#include <string_view>

#include "base/file.h"

namespace sparsesync {

// The text without the user, password and query of any URL in it.
std::string hide_secrets(std::string_view text);

// Without the space around it. Throws std::invalid_argument, naming only `origin`, if it could not
// stand in a header.
std::string checked_token(std::string_view token, std::string_view origin);
// From the file if there is one, and otherwise from the environment. Empty if there is none.
std::string find_token(const std::optional<fs::path>& file);

// Its time tells nothing of where the two differ.
[[nodiscard]] bool is_same_secret(std::string_view given, std::string_view secret);

}  // namespace sparsesync
