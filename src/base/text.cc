#include "base/text.h"

#include <iconv.h>

#include <fmt/core.h>

#include <algorithm>
#include <array>
#include <cstdint>

#include "base/fail.h"
#include "base/secrets.h"
#include "base/wire.h"

namespace sparsesync {
namespace {

struct CodePoint {
  std::uint32_t value = 0;
  std::size_t bytes = 0;  // Zero if the text does not start with valid UTF-8.
};

CodePoint first_code_point(std::string_view text) {
  const auto lead = static_cast<std::uint8_t>(text[0]);
  if (lead < 0x80) return {lead, 1};
  const std::size_t bytes = 2U + (lead >= 0xE0 ? 1 : 0) + (lead >= 0xF0 ? 1 : 0);
  if (lead < 0xC0 || lead > 0xF4 || text.size() < bytes) return {};
  std::uint32_t value = lead & (0x7FU >> bytes);
  for (std::size_t i = 1; i < bytes; ++i) {
    const auto next = static_cast<std::uint8_t>(text[i]);
    if ((next & 0xC0) != 0x80) return {};
    value = value << 6 | (next & 0x3FU);
  }
  constexpr std::array<std::uint32_t, 5> kSmallest = {0, 0, 0x80, 0x800, 0x10000};
  const bool surrogate = value >= 0xD800 && value < 0xE000;
  if (value < kSmallest[bytes] || value > 0x10FFFF || surrogate) return {};
  return {value, bytes};
}

// Also what breaks a line, or turns the direction of the text after it.
bool is_control(std::uint32_t value) {
  return value < 0x20 || (value >= 0x7F && value < 0xA0) || (value >= 0x2028 && value <= 0x202E) ||
         (value >= 0x2066 && value <= 0x2069);
}

}  // namespace

bool is_utf8(std::string_view text) {
  while (!text.empty()) {
    const std::size_t bytes = first_code_point(text).bytes;
    if (bytes == 0) return false;
    text.remove_prefix(bytes);
  }
  return true;
}

std::string lower_case(std::string_view text) {
  std::string lower(text);
  for (char& letter : lower) {
    if (letter >= 'A' && letter <= 'Z') letter += 'a' - 'A';
  }
  return lower;
}

std::string printable(std::string_view text) {
  std::string out;
  while (!text.empty()) {
    const CodePoint point = first_code_point(text);
    if (point.bytes == 0 || is_control(point.value)) {
      out += fmt::format("\\x{:02x}", static_cast<std::uint8_t>(text[0]));
      text.remove_prefix(1);
    } else {
      out += text.substr(0, point.bytes);
      text.remove_prefix(point.bytes);
    }
  }
  return out;
}

std::string quote(std::string_view text) {
  constexpr std::size_t kLongest = 300;
  const std::string shown = hide_secrets(text);
  return "'" + printable(shown.substr(0, kLongest)) + (shown.size() > kLongest ? "...'" : "'");
}

std::string quote_some(std::span<const std::string> texts) {
  const std::size_t shown = std::min<std::size_t>(texts.size(), 5);
  std::string out;
  for (std::size_t i = 0; i < shown; ++i) out += (i == 0 ? "" : ", ") + quote(texts[i]);
  if (texts.size() > shown) out += fmt::format(" and {} more", texts.size() - shown);
  return out;
}

std::string decode_text_file(Bytes content, std::string_view what) {
  std::string text(text_of(content));
  if (text.starts_with("\xEF\xBB\xBF")) return text.substr(3);
  if (!text.starts_with("\xFF\xFE") && !text.starts_with("\xFE\xFF")) return text;
  std::string converted(2 * text.size(), '\0');
  char* in = text.data();
  char* out = converted.data();
  std::size_t in_left = text.size();
  std::size_t out_left = converted.size();
  iconv_t converter = ::iconv_open("UTF-8", "UTF-16");
  if (reinterpret_cast<std::intptr_t>(converter) == -1) {
    fail<UnsupportedError>("{} is in UTF-16. Save it as UTF-8.", what);
  }
  ::iconv(converter, &in, &in_left, &out, &out_left);
  ::iconv_close(converter);
  if (in_left != 0) fail_damaged(what, "its UTF-16 is invalid");
  converted.resize(converted.size() - out_left);
  return converted;
}

}  // namespace sparsesync
