#include "base/secrets.h"

#include <algorithm>
#include <cstdlib>

#include "base/bounds.h"
#include "base/fail.h"

namespace sparsesync {
namespace {

constexpr const char* kTokenVariable = "SPARSESYNC_TOKEN";
constexpr std::string_view kSpace = " \t\r\n";
constexpr std::size_t kLongestToken = 4096;

// With a port or without.
bool ends_like_a_host(std::string_view authority) {
  const std::size_t mark = authority.find_last_of(":@]");
  if (mark == std::string_view::npos || authority[mark] != ':') return true;
  const std::string_view port = authority.substr(mark + 1);
  return !port.empty() && port.find_first_not_of("0123456789") == std::string_view::npos;
}

}  // namespace

std::string hide_secrets(std::string_view text) {
  std::string out;
  for (std::size_t mark = 0; (mark = text.find("://")) != std::string_view::npos;) {
    out += text.substr(0, mark + 3);
    text.remove_prefix(mark + 3);
    std::string_view url = text.substr(0, text.find_first_of(kSpace));
    text.remove_prefix(url.size());
    // A password that was not escaped may hold a slash or a question mark.
    const std::string_view authority = url.substr(0, url.find_first_of("/?"));
    const std::size_t at =
        url.rfind('@', ends_like_a_host(authority) ? authority.size() : url.size());
    if (at != std::string_view::npos) url.remove_prefix(at + 1);
    out += url.substr(0, url.find('?'));
  }
  return out += text;
}

std::string checked_token(std::string_view token, std::string_view origin) {
  token.remove_prefix(std::min(token.size(), token.find_first_not_of(kSpace)));
  token = token.substr(0, token.find_last_not_of(kSpace) + 1);
  const auto is_visible = [](char letter) { return letter > ' ' && letter <= '~'; };
  if (token.size() > kLongestToken || !std::all_of(token.begin(), token.end(), is_visible)) {
    fail<std::invalid_argument>(
        "the token in {} must be one word of at most {} ASCII characters. 'openssl rand -hex 32' "
        "makes one",
        origin, kLongestToken);
  }
  return std::string(token);
}

std::string find_token(const std::optional<fs::path>& file) {
  if (!file) {
    const char* from_environment = ::secure_getenv(kTokenVariable);
    return checked_token(from_environment == nullptr ? "" : from_environment, kTokenVariable);
  }
  const Buffer content = File(*file, File::Mode::kRead).read_all(limits::kMiB);
  std::string token =
      checked_token(decode_text_file(content, quote_path(*file)), quote_path(*file));
  if (token.empty()) fail<std::invalid_argument>("the token file {} is empty", quote_path(*file));
  return token;
}

bool is_same_secret(std::string_view given, std::string_view secret) {
  volatile unsigned difference = given.size() == secret.size() ? 0 : 1;
  for (std::size_t i = 0; i < given.size() && !secret.empty(); ++i) {
    difference = difference | static_cast<unsigned char>(given[i] ^ secret[i % secret.size()]);
  }
  return difference == 0;
}

}  // namespace sparsesync
