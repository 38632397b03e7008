#include "checkpoint/side_files.h"

#include <algorithm>
#include "base/bounds.h"
#include "base/fail.h"
#include "base/folder.h"
#include "checkpoint/listing.h"

namespace sparsesync {

namespace {

constexpr std::string_view kFolderMark = "--";

// transformers' named chat templates, and sentence-transformers' modules, such as "1_Pooling".
bool is_model_folder(std::string_view name) {
  const std::size_t digits = name.find_first_not_of("0123456789");
  return name == "additional_chat_templates" ||
         (digits != 0 && digits != std::string_view::npos && name[digits] == '_' &&
          name.find('-') == std::string_view::npos);
}

std::vector<std::string> side_files_in(const fs::path& folder) {
  std::vector<std::string> names = list_folder(folder);
  std::erase_if(names, [&](const std::string& name) {
    return !is_side_file_name(name) || is_folder(folder / name);
  });
  return names;
}

}  // namespace

fs::path side_file_path(const std::string& name) {
  const std::size_t mark = name.find(kFolderMark);
  if (mark == std::string::npos || !is_model_folder(name.substr(0, mark))) return name;
  return fs::path(name.substr(0, mark)) / name.substr(mark + kFolderMark.size());
}

std::vector<std::string> list_side_files(const fs::path& folder) {
  std::vector<std::string> names = side_files_in(folder);
  std::erase_if(names, [](const std::string& name) { return side_file_path(name) != name; });
  for (const std::string& inner : list_folder(folder)) {
    if (!is_model_folder(inner) || !is_utf8(inner) || !is_folder(folder / inner)) continue;
    for (const std::string& name : side_files_in(folder / inner))
      names.push_back(fmt::format("{}{}{}", inner, kFolderMark, name));
  }
  return names;
}

std::vector<std::string> list_left_out_folders(const fs::path& folder) {
  std::vector<std::string> names = list_folder(folder);
  std::erase_if(names, [&](const std::string& name) {
    if (name.starts_with('.') || !is_folder(folder / name)) return true;
    if (holds_weights(folder / name)) return false;
    try {
      return is_model_folder(name) || side_files_in(folder / name).empty();
    } catch (const StoreError&) {
      return true;  // Such as lost+found.
    }
  });
  return names;
}

void write_side_file(const fs::path& folder, const std::string& name, Bytes content,
                     const fs::path& drafts) {
  const fs::path path = folder / side_file_path(name);
  if (path.filename() != name) make_folders(path.parent_path());
  replace_file(path, content, drafts);
}

SideFiles read_side_files(const fs::path& folder) {
  SideFiles files;
  std::uint64_t total_bytes = 0;
  for (const std::string& name : list_side_files(folder)) {
    const File file(folder / side_file_path(name), File::Mode::kRead);
    total_bytes += file.size();
    if (total_bytes > limits::kSideFileBytes || files.size() == limits::kSideFiles) {
      fail<UnsupportedError>(
          "with {}, the files beside the weights pass the limit of {} files or {} bytes. Move away "
          "those that the model does not need.",
          quote_path(file.path()), limits::kSideFiles, limits::kSideFileBytes);
    }
    files.emplace(name, file.read_all(limits::kSideFileBytes));
  }
  return files;
}

}  // namespace sparsesync
