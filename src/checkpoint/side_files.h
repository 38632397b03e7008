#pragma once

#include <string>

#include "base/file.h"
#include "format/records.h"

// What lies beside a checkpoint's weights and belongs to the model: its config and tokenizer.
namespace sparsesync {

// Format 1 has only flat names. A file of a subfolder that loaders read is "FOLDER--FILE" there.
fs::path side_file_path(const std::string& name);

// A side file with this prefix stands in for one that neither the stream nor a mirror's folder has.
inline constexpr std::string_view kDefaultPrefix = "default--";

// `files` is keyed by the names of a stream's side files.
bool is_adapter(const auto& files) {
  return files.contains("adapter_config.json") && !files.contains("config.json");
}

std::vector<std::string> list_side_files(const fs::path& folder);
SideFiles read_side_files(const fs::path& folder);
// The subfolders that may belong to the model, and of which something is not a side file.
std::vector<std::string> list_left_out_folders(const fs::path& folder);
void write_side_file(const fs::path& folder, const std::string& name, Bytes content,
                     const fs::path& drafts);

}  // namespace sparsesync
