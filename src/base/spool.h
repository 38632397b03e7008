#pragma once

#include <cstdint>
#include <optional>

#include "base/file.h"

namespace sparsesync {

// Holds bytes in memory up to a budget, and the rest in mapped, nameless files.
class Spool {
 public:
  explicit Spool(std::optional<fs::path> folder = std::nullopt) : folder_(std::move(folder)) {}

  // The result may outlive the spool.
  SharedBytes keep(Buffer bytes);
  // A copy, since a mapping of the file itself would crash if somebody cut the file short.
  SharedBytes keep(const File& file);

 private:
  std::optional<fs::path> folder_;
  std::uint64_t memory_bytes_ = 0;
  std::optional<File> segment_;
  SharedBytes mapping_;
  std::uint64_t segment_used_ = 0;
};

}  // namespace sparsesync
