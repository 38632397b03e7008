#pragma once

#include <CLI/CLI.hpp>

#include "analyze/units.h"
#include "base/fail.h"
#include "base/folder.h"
#include "base/number.h"

// Checks of single arguments.
namespace sparsesync::cli {

// CLI11 alone would read "010" as octal, and let "-1" wrap around.
inline CLI::Validator whole_number(std::uint64_t least, std::uint64_t most) {
  const auto check = [=](std::string& text) {
    const std::optional<std::uint64_t> value = parse_number(text);
    if (!value || *value < least || *value > most) {
      return fmt::format("{} is not a whole number from {} to {}", quote(text), least, most);
    }
    text = std::to_string(*value);
    return std::string();
  };
  return {check, ""};
}

// An unset shell variable must not come to mean the current folder. A supervisor passes ~ on as it
// is.
inline CLI::Validator a_path() {
  return {[](std::string& text) { return (text = expand_home(text)).empty() ? "it is empty" : ""; },
          ""};
}

// Turns such as 8MiB into a number.
inline CLI::Validator size_with_unit() {
  const auto check = [](std::string& text) {
    const std::optional<std::uint64_t> bytes = parse_size(text);
    if (!bytes) return fmt::format("{} is not a size such as 65536, 8MiB or 1.5 GB", quote(text));
    text = std::to_string(*bytes);
    return std::string();
  };
  return {check, ""};
}

// It may be a secret that lost its name, so it is not shown.
inline CLI::Validator name_and_value() {
  const auto check = [](const std::string& text) {
    const std::size_t mark = text.find_first_not_of("abcdefghijklmnopqrstuvwxyz0123456789_");
    return mark != 0 && mark != std::string::npos && text[mark] == '=' ? "" : "it takes name=VALUE";
  };
  return {check, ""};
}

inline CLI::Validator bandwidth() {
  const auto check = [](const std::string& text) {
    if (parse_bandwidth(text)) return std::string();
    return fmt::format("{} is not a speed such as 100Mbit, 10Gbit or 1.5GB/s", quote(text));
  };
  return {check, ""};
}

}  // namespace sparsesync::cli
