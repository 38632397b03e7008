#pragma once

#include <string>

namespace sparsesync::cli {

inline constexpr std::size_t kLineWidth = 100;

// Breaks lines at spaces. A longer word stays whole.
inline std::string wrap(std::string text, std::size_t width = kLineWidth) {
  for (std::size_t start = 0; text.size() - start > width;) {
    std::size_t space = text.rfind(' ', start + width);
    if (space == std::string::npos || space < start) space = text.find(' ', start + width);
    if (space == std::string::npos) break;
    text[space] = '\n';
    start = space + 1;
  }
  return text;
}

}  // namespace sparsesync::cli
