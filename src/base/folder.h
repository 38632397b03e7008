#pragma once

#include <string>
#include <vector>

#include "base/file.h"

namespace sparsesync {

[[nodiscard]] bool is_present(const fs::path& path);  // True for a broken link too.
[[nodiscard]] bool is_folder(const fs::path& path);
// With ~ or ~user at its start replaced as a shell does it, unless that very path exists.
std::string expand_home(const std::string& path);
// Whether `name` is one path component, so that it cannot lead out of a folder.
[[nodiscard]] bool is_plain_name(std::string_view name);

// Sorted. Empty if there is no such folder.
std::vector<std::string> list_folder(const fs::path& folder);
void make_folders(const fs::path& folder);
// Makes the folder's entries survive a power loss.
void sync_folder(const fs::path& folder);
// Makes an NFS client forget that it found names in the folder missing.
void revalidate_folder(const fs::path& folder);

void remove_file(const fs::path& path);  // It may be absent.

// A file that gets its real name only when it is whole and on disk. Otherwise it is removed.
class DraftFile {
 public:
  // `folder` must be on the same file system as the real name.
  explicit DraftFile(const fs::path& folder);
  ~DraftFile();
  DraftFile(const DraftFile&) = delete;
  DraftFile& operator=(const DraftFile&) = delete;

  [[nodiscard]] const File& file() const { return file_; }
  // Replaces the name, so a file that it links to does not change.
  void replace(const fs::path& path);
  // False if the name is taken.
  bool create(const fs::path& path);

 private:
  File file_;
};

// Writes a whole file through a draft in `drafts`.
void replace_file(const fs::path& path, Bytes content, const fs::path& drafts);
// Removes the drafts of writers that were killed.
void sweep_drafts(const fs::path& folder);
// The folder that holds `path`, which is "." for a bare name.
fs::path folder_of(const fs::path& path);

}  // namespace sparsesync
