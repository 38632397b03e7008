#include "checkpoint/listing.h"

#include <algorithm>
#include <cerrno>
#include <charconv>
#include <set>

#include "base/bounds.h"
#include "base/fail.h"
#include "base/folder.h"
#include "base/json.h"
#include "base/wire.h"
#include "format/keys.h"

namespace sparsesync {
namespace {

constexpr std::string_view kFileSuffix = ".safetensors";
constexpr std::string_view kIndexSuffix = ".safetensors.index.json";

bool has(const std::vector<std::string>& names, std::string_view name) {
  return std::find(names.begin(), names.end(), name) != names.end();
}

void follow_index(Listing& listing, const std::string& name) {
  const File file(listing.folder / name, File::Mode::kRead);
  listing.index = name;
  listing.weight_map =
      parse_weight_map(file.read_all(limits::kHeaderBytes), quote_path(file.path()));
  std::set<std::string> files;
  for (const auto& entry : listing.weight_map) files.insert(entry.second);
  listing.files.assign(files.begin(), files.end());
}

// Without an index, only names like "model-00001-of-00003.safetensors" show that one is missing.
void require_whole_series(const Listing& listing) {
  constexpr std::size_t kWidth = 5;
  for (const std::string& name : listing.files) {
    const std::size_t of = name.rfind("-of-");
    if (of == std::string::npos || of < kWidth) continue;
    std::size_t count = 0;
    const char* end = std::from_chars(&name[of + 4], name.data() + name.size(), count).ptr;
    const std::string_view prefix = std::string_view(name).substr(0, of - kWidth);
    const auto found = std::count_if(listing.files.begin(), listing.files.end(), [&](auto& other) {
      return other.starts_with(prefix) && other.ends_with(name.substr(of));
    });
    if (end != kFileSuffix || static_cast<std::size_t>(found) >= count) continue;
    fail<NotFoundError>("{} holds {} of the {} files that {} belongs to. Copy the others.",
                        quote_path(listing.folder), found, count, quote(name));
  }
}

// Some trainers save its state beside the weights, and it changes everywhere in every step.
void leave_out_optimizer(std::vector<std::string>& files) {
  const auto is_state = [](const std::string& name) { return name.starts_with("optimizer"); };
  if (!std::all_of(files.begin(), files.end(), is_state)) std::erase_if(files, is_state);
}

// Without a config, a folder is no library's, and its files count together unless a name says that
// it is another copy of the model or has another job.
void keep_what_loader_reads(Listing& listing) {
  for (const std::string_view main : {kSingleFileName, kDiffusersFileName, kAdapterFileName}) {
    if (!has(listing.files, main)) continue;
    const bool has_config = is_present(
        listing.folder / (main == kAdapterFileName ? "adapter_config.json" : "config.json"));
    const std::string_view variant = main.substr(0, main.find('.') + 1);
    std::erase_if(listing.files, [&](const std::string& name) {
      return name != main && (has_config || name.starts_with(variant) ||
                              name.starts_with("consolidated") || name == kAdapterFileName);
    });
    return;
  }
}

[[noreturn]] void fail_no_weights(const fs::path& folder) {
  refuse_pipeline(folder);
  for (const std::string& name : list_folder(folder)) {
    if (name.starts_with("pytorch_model") && name.ends_with(".bin")) {
      fail<UnsupportedError>(
          "{} holds its weights as the pickle file {}, which is never loaded. Save them as "
          "safetensors.",
          quote_path(folder), quote(name));
    }
  }
  if (holds_stream(folder)) {
    fail<NotFoundError>("{} is a store, not a checkpoint. Check the order of the arguments.",
                        quote_path(folder));
  }
  fail<NotFoundError>("{} holds no .safetensors file. Name the folder of one checkpoint.",
                      quote_path(folder));
}

Listing list_checkpoint_folder(const fs::path& folder) {
  Listing listing{folder};
  std::vector<std::string> indexes;
  for (std::string& name : list_weights_files(folder)) {
    (name.ends_with(kIndexSuffix) ? indexes : listing.files).push_back(std::move(name));
  }
  for (const std::string_view main : {kSingleFileName, kDiffusersFileName}) {
    if (has(indexes, index_file_name(main))) indexes = {index_file_name(main)};
  }
  if (indexes.size() > 1) {
    fail<UnsupportedError>("{} has several indexes: {}. Pass the path of one.", quote_path(folder),
                           quote_some(indexes));
  }
  if (indexes.empty()) {
    if (listing.files.empty()) fail_no_weights(folder);
    leave_out_optimizer(listing.files);
    keep_what_loader_reads(listing);
    require_whole_series(listing);
    return listing;
  }
  const bool has_single_file = has(listing.files, kSingleFileName);
  follow_index(listing, indexes[0]);
  // Saving over a sharded checkpoint leaves its index behind, and from_pretrained ignores it.
  if (has_single_file && !has(listing.files, kSingleFileName)) {
    return {folder, false, {std::string(kSingleFileName)}};
  }
  return listing;
}

}  // namespace

Listing list_checkpoint(const fs::path& path) {
  if (is_folder(path)) {
    Listing listing = list_checkpoint_folder(path);
    for (std::string& name : list_weights_files(path)) {
      const bool is_other = name.ends_with(kFileSuffix) && !name.starts_with("optimizer") &&
                            !has(listing.files, name);
      if (is_other) listing.others.push_back(std::move(name));
    }
    return listing;
  }
  if (!is_present(path)) fail_io("open", path, ENOENT);
  Listing listing{path.parent_path(), true, {path.filename()}};
  if (path.native().ends_with(kIndexSuffix)) {
    listing = {folder_of(path)};
    follow_index(listing, path.filename());
  }
  return listing;
}

WeightMap parse_weight_map(Bytes index, std::string_view what) {
  const Json parsed = parse_json_object(decode_text_file(index, what), what);
  WeightMap weight_map;
  for (const auto& entry : JsonFields(parsed, what).object("weight_map").items()) {
    if (!entry.value().is_string()) fail_damaged(what, "a file name is not text");
    std::string name = entry.value();
    if (name.starts_with("./") || name.starts_with(".\\")) name.erase(0, 2);
    if (!is_plain_name(name)) {
      fail<CorruptError>("{} names the file {}, which is outside its folder. Correct the index.",
                         what, quote(name));
    }
    weight_map.emplace(entry.key(), std::move(name));
  }
  return weight_map;
}

Buffer make_index(const WeightMap& weight_map, std::uint64_t total_bytes) {
  const Json index = {{"metadata", {{"total_size", total_bytes}}}, {"weight_map", weight_map}};
  const std::string text = index.dump(2) + "\n";
  return {text.begin(), text.end()};
}

bool is_weights_name(std::string_view name) {
  return is_plain_name(name) && !name.starts_with('.') &&
         (name.ends_with(kFileSuffix) || name.ends_with(kIndexSuffix));
}

std::vector<std::string> list_weights_files(const fs::path& folder) {
  std::vector<std::string> names = list_folder(folder);
  std::erase_if(names, [&](const std::string& name) {
    return !is_weights_name(name) || is_folder(folder / name);
  });
  return names;
}

std::string shard_file_name(std::string_view single, std::size_t number, std::size_t count) {
  return fmt::format("{}-{:05}-of-{:05}{}", single.substr(0, single.find('.')), number, count,
                     kFileSuffix);
}

std::string index_file_name(std::string_view single) {
  return fmt::format("{}{}", single.substr(0, single.find('.')), kIndexSuffix);
}

void refuse_pipeline(const fs::path& folder) {
  if (!is_present(folder / "model_index.json")) return;
  fail<UnsupportedError>(
      "{} is a diffusers pipeline, which has a model in each subfolder. Name the one that you "
      "train, such as unet or transformer.",
      quote_path(folder));
}

bool holds_stream(const fs::path& folder) {
  return is_folder(folder / keys::kManifests);
}

bool holds_weights(const fs::path& folder) {
  try {
    return is_folder(folder) && !list_weights_files(folder).empty();
  } catch (const StoreError&) {
    return false;  // Such as lost+found.
  }
}

}  // namespace sparsesync
