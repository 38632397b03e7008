#pragma once

#include <span>
#include <string>
#include <string_view>

#include "sparsesync/bytes.h"

namespace sparsesync {

bool is_utf8(std::string_view text);
std::string lower_case(std::string_view text);  // Of ASCII letters, in any locale.

// Users' text with control characters and invalid UTF-8 escaped, so that it is safe to print.
std::string printable(std::string_view text);
// The same in quotes, without the secrets of a URL, and cut short if it is very long.
std::string quote(std::string_view text);
// "'a', 'b' and 3 more".
std::string quote_some(std::span<const std::string> texts);

// What a text file says, in UTF-8. Editors on Windows add a mark, and PowerShell writes UTF-16.
std::string decode_text_file(Bytes content, std::string_view what);

}  // namespace sparsesync
