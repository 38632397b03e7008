#include "base/folder.h"

#include <dirent.h>
#include <fcntl.h>
#include <pwd.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <chrono>
#include <cstdio>

#include "base/fail.h"
#include "base/hash.h"
#include "sparsesync/runtime.h"

namespace sparsesync {
namespace {

constexpr std::string_view kDraftPrefix = ".sparsesync-draft-";

bool is_missing_call(int error) {
  return error == ENOSYS || error == EOPNOTSUPP || error == EPERM || error == EINVAL;
}

File create_draft(const fs::path& folder) {
  const std::string name = std::string(kDraftPrefix) + to_hex(system_runtime()->random());
  std::optional<File> file = File::open_if_present(folder / name, File::Mode::kCreateNew);
  if (!file) fail_io("write in", folder, ENOENT);
  return std::move(*file);
}

bool is_older_than(const File& file, std::chrono::minutes age) {
  std::error_code error;
  const auto written = fs::last_write_time(file.path(), error);
  return !error && fs::file_time_type::clock::now() - written > age;
}

// A live writer locks its draft before the first write. Where there are no locks, age has to tell.
bool is_abandoned(const File& draft) {
  if (draft.size() == 0 && !is_older_than(draft, std::chrono::minutes(1))) return false;
  try {
    return draft.try_lock(File::Lock::kShared);
  } catch (const UnsupportedError&) {
    return is_older_than(draft, std::chrono::hours(1));
  }
}

void rename_path(const fs::path& from, const fs::path& to) {
  if (::rename(from.c_str(), to.c_str()) == 0) return;
  if (errno == ENOSYS || errno == EOPNOTSUPP) {
    fail<UnsupportedError>("cannot write {}: its file system lacks rename. Use another one.",
                           quote_path(to));
  }
  fail_io("write", to, errno);
}

}  // namespace

bool is_present(const fs::path& path) {
  struct stat status {};
  return ::lstat(path.c_str(), &status) == 0;
}

bool is_folder(const fs::path& path) {
  std::error_code ignored;
  return fs::is_directory(path, ignored);
}

std::string expand_home(const std::string& path) {
  if (!path.starts_with('~') || is_present(path)) return path;
  const std::size_t slash = std::min(path.find('/'), path.size());
  const std::string user = path.substr(1, slash - 1);
  const char* home = user.empty() ? ::secure_getenv("HOME") : nullptr;
  passwd entry{};
  passwd* found = nullptr;
  std::array<char, 4096> texts{};
  if (home == nullptr) {
    user.empty() ? ::getpwuid_r(::getuid(), &entry, texts.data(), texts.size(), &found)
                 : ::getpwnam_r(user.c_str(), &entry, texts.data(), texts.size(), &found);
    if (found == nullptr) return path;
    home = found->pw_dir;
  }
  return home + path.substr(slash);
}

bool is_plain_name(std::string_view name) {
  return !name.empty() && name != "." && name != ".." &&
         name.find_first_of(std::string_view("/\\\0", 3)) == std::string_view::npos;
}

std::vector<std::string> list_folder(const fs::path& folder) {
  std::vector<std::string> names;
  std::error_code error;
  for (fs::directory_iterator entry(folder, error); !error && entry != fs::directory_iterator();
       entry.increment(error)) {
    names.push_back(entry->path().filename());
  }
  if (error && error.value() != ENOENT) fail_io("list", folder, error.value());
  std::sort(names.begin(), names.end());
  return names;
}

void make_folders(const fs::path& folder) {
  if (is_folder(folder)) return;
  std::error_code error;
  fs::create_directories(folder, error);
  if (error) fail_io("create the folder", folder, error.value());
  sync_folder(folder / "..");
}

void sync_folder(const fs::path& folder) {
  const int descriptor = ::open(folder.c_str(), O_RDONLY | O_DIRECTORY | O_CLOEXEC);
  if (descriptor < 0 && errno == EACCES) return;
  if (descriptor < 0) fail_io("open", folder, errno);
  const int error = ::fsync(descriptor) == 0 ? 0 : errno;
  ::close(descriptor);
  if (error != 0 && !is_missing_call(error)) fail_io("flush", folder, error);
}

void revalidate_folder(const fs::path& folder) {
  DIR* listing = ::opendir(folder.c_str());
  if (listing == nullptr) return;
  std::ignore = ::readdir(listing);  // NOLINT(concurrency-mt-unsafe): the stream is ours alone.
  ::closedir(listing);
}

void remove_file(const fs::path& path) {
  if (::unlink(path.c_str()) != 0 && errno != ENOENT) fail_io("remove", path, errno);
}

DraftFile::DraftFile(const fs::path& folder) : file_(create_draft(folder)) {
  try {
    std::ignore = file_.try_lock(File::Lock::kExclusive);
  } catch (const UnsupportedError&) {
    // The lock only speeds up sweep_drafts.
  }
}

DraftFile::~DraftFile() {
  ::unlink(file_.path().c_str());
}

void DraftFile::replace(const fs::path& path) {
  file_.sync();
  rename_path(file_.path(), path);
  sync_folder(folder_of(path));
}

bool DraftFile::create(const fs::path& path) {
  file_.sync();
  const char* draft = file_.path().c_str();
  int result = ::link(draft, path.c_str());
  if (result != 0 && is_missing_call(errno)) {
    result = ::renameat2(AT_FDCWD, draft, AT_FDCWD, path.c_str(), RENAME_NOREPLACE);
  }
  if (result != 0) {
    if (errno == EEXIST) return false;
    if (!is_missing_call(errno)) fail_io("create", path, errno);
    fail<UnsupportedError>(
        "cannot create {} safely: its file system lacks both link and renameat2. Use another one.",
        quote_path(path));
  }
  sync_folder(folder_of(path));
  return true;
}

void replace_file(const fs::path& path, Bytes content, const fs::path& drafts) {
  DraftFile draft(drafts);
  draft.file().write_at(0, content);
  draft.replace(path);
}

void sweep_drafts(const fs::path& folder) {
  for (const std::string& name : list_folder(folder)) {
    if (!name.starts_with(kDraftPrefix)) continue;
    try {
      const std::optional<File> draft = File::open_if_present(folder / name);
      if (draft && is_abandoned(*draft)) remove_file(draft->path());
    } catch (const StoreError&) {
      // Another user's draft is theirs to remove.
    }
  }
}

fs::path folder_of(const fs::path& path) {
  return path.has_parent_path() ? path.parent_path() : ".";
}

}  // namespace sparsesync
