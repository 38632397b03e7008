#pragma once

#include <string>

// A URL's scheme may be written in any case.
namespace sparsesync {

// In lower case. Empty for a path.
std::string scheme_of(const std::string& url);
std::string with_lower_case_scheme(const std::string& url);
// With each %XX as its byte. Throws std::invalid_argument for %00.
std::string without_escapes(const std::string& text);

}  // namespace sparsesync
