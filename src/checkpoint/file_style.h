#pragma once

#include <optional>
#include <string>

#include "checkpoint/checkpoint.h"
#include "format/records.h"

namespace sparsesync {

// What a loader needs of a checkpoint's files beyond their tensors.
struct FileStyle {
  std::string file_name{kSingleFileName};  // If there is only one.
  HeaderMetadata metadata;

  friend bool operator==(const FileStyle&, const FileStyle&) = default;
};

// The side file that carries a style, unless that is the plain one.
inline constexpr const char* kStyleFileName = "sparsesync--style.json";

FileStyle style_of(const Checkpoint& checkpoint);
void add_style_file(const FileStyle& style, SideFiles& files);
// Removes the file. Throws CorruptError if it is damaged.
FileStyle take_style_file(SideFiles& files);

}  // namespace sparsesync
