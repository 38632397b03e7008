#pragma once

#include <string>

// A URL's scheme may be written in any case.
namespace sparsesync {

// In lower case. Empty for a path.
std::string scheme_of(const std::string& url);
std::string with_lower_case_scheme(const std::string& url);

}  // namespace sparsesync
