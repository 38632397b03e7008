#include "analyze/units.h"

#include <fmt/core.h>

#include <algorithm>
#include <charconv>
#include <cmath>

#include "base/text.h"

namespace sparsesync {
namespace {

constexpr std::string_view kPrefixes = "kMGTPE";

// Three digits, and no exponent.
std::string short_number(double value) {
  if (value >= 999.5 || value == 0) return fmt::format("{:.0f}", value);
  if (value >= 1e-4) return fmt::format("{:.3g}", value);
  return fmt::format("{:.{}f}", value, 1 - static_cast<int>(std::floor(std::log10(value))));
}

std::string with_prefix(double value, std::string_view unit) {
  std::size_t steps = 0;
  for (; value >= 999.5 && steps < kPrefixes.size(); ++steps) value /= 1000;
  const std::string_view prefix = steps == 0 ? "" : kPrefixes.substr(steps - 1, 1);
  return fmt::format("{} {}{}", short_number(value), prefix, unit);
}

}  // namespace

std::string format_bytes(double bytes) {
  return with_prefix(std::round(bytes), "B");
}

std::string format_bandwidth(double bits_per_second) {
  return with_prefix(bits_per_second, "bit/s");
}

std::string format_seconds(double seconds) {
  if (seconds >= 7200) return short_number(seconds / 3600) + " h";
  return seconds < 0.9995 ? short_number(1000 * seconds) + " ms" : short_number(seconds) + " s";
}

std::string format_share(double share) {
  return short_number(100 * share) + "%";
}

std::string format_ratio(double ratio) {
  return fmt::format("{:.{}f}x", ratio, ratio < 10 ? 1 : 0);
}

std::optional<std::uint64_t> parse_size(std::string_view text) {
  double value = 0;
  const char* end = text.data() + text.size();
  const auto parsed = std::from_chars(text.data(), end, value, std::chars_format::fixed);
  std::string_view rest(parsed.ptr, end);
  rest.remove_prefix(std::min(rest.find_first_not_of(' '), rest.size()));
  const std::string unit = lower_case(rest);
  const bool may_be_bits = rest.size() == 2 && rest[1] == 'b' && rest != unit;
  if (parsed.ec != std::errc() || may_be_bits) return std::nullopt;
  if (!unit.empty() && unit != "b") {
    const std::size_t power = lower_case(kPrefixes).find(unit[0]);
    if (power == std::string::npos || (unit.substr(1) != "b" && unit.substr(1) != "ib"))
      return std::nullopt;
    value *= std::pow(unit.size() == 3 ? 1024.0 : 1000.0, static_cast<double>(power + 1));
  } else if (value != std::floor(value)) {
    return std::nullopt;
  }
  return value >= 0 && value < 0x1p63 ? std::optional<std::uint64_t>(std::llround(value))
                                      : std::nullopt;
}

std::optional<double> parse_bandwidth(std::string_view text) {
  double value = 0;
  const char* end = text.data() + text.size();
  const auto parsed = std::from_chars(text.data(), end, value);
  if (parsed.ec != std::errc()) return std::nullopt;
  std::string_view unit(parsed.ptr, end);
  unit.remove_prefix(std::min(unit.find_first_not_of(' '), unit.size()));
  const std::string_view prefix = unit.substr(0, 1);
  const std::size_t power =
      prefix.empty() ? std::string::npos : lower_case(kPrefixes).find(lower_case(prefix));
  if (power != std::string::npos) {
    value *= std::pow(1000.0, static_cast<double>(power + 1));
    unit.remove_prefix(1);
  }
  const bool has_capital_prefix = prefix != lower_case(prefix);
  if (unit.ends_with("/s") || unit.ends_with("ps")) unit.remove_suffix(2);
  const bool is_bits = lower_case(unit) == "bit" || lower_case(unit) == "bits" ||
                       (unit == "b" && (has_capital_prefix || text.ends_with("bps")));
  if (!is_bits && unit != "B") return std::nullopt;
  value *= is_bits ? 1 : 8;
  return value >= 1 && value <= 1e18 ? std::optional(value) : std::nullopt;
}

}  // namespace sparsesync
