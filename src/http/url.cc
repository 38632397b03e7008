#include "http/url.h"

#include "base/text.h"

namespace sparsesync {

std::string scheme_of(const std::string& url) {
  const std::size_t mark = url.find("://");
  return mark != std::string::npos && url.find('/') > mark ? lower_case(url.substr(0, mark)) : "";
}

std::string with_lower_case_scheme(const std::string& url) {
  const std::string scheme = scheme_of(url);
  return scheme + url.substr(scheme.size());
}

}  // namespace sparsesync
