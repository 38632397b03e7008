#include "checkpoint/side_files.h"

#include "base/bounds.h"
#include "base/fail.h"
#include "base/folder.h"

namespace sparsesync {

std::vector<std::string> list_side_files(const fs::path& folder) {
  std::vector<std::string> names = list_folder(folder);
  std::erase_if(names, [&](const std::string& name) {
    return !is_side_file_name(name) || is_folder(folder / name);
  });
  return names;
}

SideFiles read_side_files(const fs::path& folder) {
  SideFiles files;
  std::uint64_t total_bytes = 0;
  for (const std::string& name : list_side_files(folder)) {
    const File file(folder / name, File::Mode::kRead);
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
