#pragma once

#include <map>
#include <optional>
#include <string>
#include <vector>

#include "base/file.h"

// Which files make up a checkpoint.
namespace sparsesync {

inline constexpr std::string_view kSingleFileName = "model.safetensors";
inline constexpr std::string_view kAdapterFileName = "adapter_model.safetensors";
inline constexpr std::string_view kIndexFileName = "model.safetensors.index.json";

inline constexpr std::string_view kDiffusersFileName = "diffusion_pytorch_model.safetensors";

using WeightMap = std::map<std::string, std::string>;  // From tensor to file.

struct Listing {
  fs::path folder;
  bool is_single_file = false;  // The path named a safetensors file, not its folder.
  std::vector<std::string> files;
  std::optional<std::string> index;
  WeightMap weight_map;
  std::vector<std::string>
      others;  // Safetensors files of the folder that its loader would not read.
};

Listing list_checkpoint(const fs::path& path);

// Takes UTF-8 with or without a mark, and UTF-16 as Windows tools write it.
WeightMap parse_weight_map(Bytes index, std::string_view what);
Buffer make_index(const WeightMap& weight_map, std::uint64_t total_bytes);

// A safetensors file or an index, and not hidden.
[[nodiscard]] bool is_weights_name(std::string_view name);
std::vector<std::string> list_weights_files(const fs::path& folder);
// Both are for weights that would otherwise be in the one file `single`.
std::string shard_file_name(std::string_view single, std::size_t number, std::size_t count);
std::string index_file_name(std::string_view single);

// Throws UnsupportedError if the folder is a diffusers pipeline, whose subfolders are several
// models.
void refuse_pipeline(const fs::path& folder);

// So that a user who gave a store in place of a checkpoint can be told so.
[[nodiscard]] bool holds_stream(const fs::path& folder);

// False also for a folder that cannot be listed.
[[nodiscard]] bool holds_weights(const fs::path& folder);

}  // namespace sparsesync
