#include "http/url.h"

#include <curl/curl.h>

#include <memory>

#include "base/fail.h"

namespace sparsesync {

std::string scheme_of(const std::string& url) {
  const std::size_t mark = url.find("://");
  return mark != std::string::npos && url.find('/') > mark ? lower_case(url.substr(0, mark)) : "";
}

std::string without_escapes(const std::string& text) {
  int length = 0;
  const std::unique_ptr<char, decltype(&curl_free)> bytes(
      curl_easy_unescape(nullptr, text.c_str(), 0, &length), curl_free);
  if (!bytes) throw std::bad_alloc();
  std::string plain(bytes.get());
  if (std::ssize(plain) != length) fail<std::invalid_argument>("a path cannot hold %00");
  return plain;
}

std::string with_lower_case_scheme(const std::string& url) {
  const std::string scheme = scheme_of(url);
  return scheme + url.substr(scheme.size());
}

}  // namespace sparsesync
