#include "support/faulty_disk.h"

#include <dirent.h>
#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cerrno>

extern "C" {
int __real_open(const char* path, int flags, mode_t mode);
DIR* __real_opendir(const char* path);
ssize_t __real_pwrite(int descriptor, const void* data, size_t count, off_t offset);
int __real_fsync(int descriptor);
int __real_rename(const char* from, const char* to);
int __real_renameat2(int from_at, const char* from, int to_at, const char* to, unsigned flags);
int __real_link(const char* from, const char* to);
int __real_unlink(const char* path);
int __real_flock(int descriptor, int operation);
}

namespace sparsesync::test {
namespace {

namespace fs = std::filesystem;

constexpr std::size_t kSectorBytes = 512;

FaultyDisk* current_disk = nullptr;

std::uint64_t inode_of(const fs::path& path) {
  struct stat status {};
  ::stat(path.c_str(), &status);
  return status.st_ino;
}

fs::path path_of(int descriptor) {
  return "/proc/self/fd/" + std::to_string(descriptor);
}

}  // namespace

struct Calls {
  static bool is_refused(std::string_view call) {
    const int error =
        current_disk != nullptr && current_disk->refuse ? current_disk->refuse(call) : 0;
    if (error != 0) errno = error;
    return error != 0;
  }

  static bool is_lost(std::string_view call) {
    if (current_disk != nullptr && current_disk->changes_left_ &&
        --*current_disk->changes_left_ < 0) {
      errno = EIO;
      return true;
    }
    return is_refused(call);
  }

  static int open(const char* path, int flags, mode_t mode) {
    if (current_disk == nullptr || !current_disk->remembers_missing_files)
      return __real_open(path, flags, mode);
    errno = ENOENT;
    const int descriptor =
        current_disk->missing_.contains(path) ? -1 : __real_open(path, flags, mode);
    if (descriptor < 0 && errno == ENOENT) current_disk->missing_.insert(path);
    return descriptor;
  }

  static DIR* opendir(const char* path) {
    if (current_disk != nullptr) {
      std::erase_if(current_disk->missing_,
                    [&](const fs::path& file) { return file.parent_path() == path; });
    }
    return __real_opendir(path);
  }

  static ssize_t pwrite(int descriptor, const void* data, size_t count, off_t offset) {
    if (current_disk != nullptr && current_disk->changes_left_ == 0) {
      remember_sectors(descriptor, count / 2, offset);
      __real_pwrite(descriptor, data, count / 2, offset);
    }
    if (is_lost("pwrite")) return -1;
    if (current_disk != nullptr && current_disk->changes_left_)
      remember_sectors(descriptor, count, offset);
    return __real_pwrite(descriptor, data, count, offset);
  }

  static void remember_sectors(int descriptor, size_t count, off_t offset) {
    // A descriptor of its own, so that it does not keep the writer's lock alive.
    const std::shared_ptr<int> file(new int(__real_open(path_of(descriptor).c_str(), O_RDWR, 0)),
                                    [](const int* own) {
                                      ::close(*own);
                                      delete own;
                                    });
    const std::uint64_t inode = inode_of(path_of(descriptor));
    for (auto at = static_cast<std::size_t>(offset), end = at + count; at < end;) {
      std::string old(std::min(end - at, kSectorBytes - at % kSectorBytes), '\0');
      std::ignore = ::pread(*file, old.data(), old.size(), static_cast<off_t>(at));
      current_disk->writes_.push_front(
          {inode, [=] { __real_pwrite(*file, old.data(), old.size(), static_cast<off_t>(at)); }});
      at += old.size();
    }
  }

  static int fsync(int descriptor) {
    if (is_lost("fsync")) return -1;
    if (current_disk == nullptr) return __real_fsync(descriptor);
    const std::uint64_t inode = inode_of(path_of(descriptor));
    const auto is_flushed = [&](const FaultyDisk::Unflushed& entry) {
      return entry.inode == inode;
    };
    current_disk->writes_.remove_if(is_flushed);
    current_disk->entries_.remove_if(is_flushed);
    return 0;
  }

  static bool may_change_entry(std::string_view call, const fs::path& path) {
    if (is_lost(call)) return false;
    if (current_disk == nullptr || !current_disk->changes_left_) return true;
    const auto old = fs::exists(path) ? std::optional(read_file(path)) : std::nullopt;
    current_disk->entries_.push_front({inode_of(path.parent_path()), [=] {
                                         fs::remove(path);
                                         if (old) write_file(path, *old);
                                       }});
    return true;
  }
};

FaultyDisk::FaultyDisk() {
  current_disk = this;
}

FaultyDisk::~FaultyDisk() {
  current_disk = nullptr;
}

void FaultyDisk::lose_power(Random& random) {
  for (const auto* changes : {&writes_, &entries_}) {
    for (const Unflushed& change : *changes) {
      if (random() % 2 == 0) change.revert();
    }
  }
}

}  // namespace sparsesync::test

using sparsesync::test::Calls;

extern "C" {
int __wrap_open(const char* path, int flags, mode_t mode) {
  return Calls::open(path, flags, mode);
}
DIR* __wrap_opendir(const char* path) {
  return Calls::opendir(path);
}
ssize_t __wrap_pwrite(int descriptor, const void* data, size_t count, off_t offset) {
  return Calls::pwrite(descriptor, data, count, offset);
}
int __wrap_fsync(int descriptor) {
  return Calls::fsync(descriptor);
}
int __wrap_rename(const char* from, const char* to) {
  return Calls::may_change_entry("rename", to) ? __real_rename(from, to) : -1;
}
int __wrap_renameat2(int from_at, const char* from, int to_at, const char* to, unsigned flags) {
  return Calls::may_change_entry("renameat2", to)
             ? __real_renameat2(from_at, from, to_at, to, flags)
             : -1;
}
int __wrap_link(const char* from, const char* to) {
  return Calls::may_change_entry("link", to) ? __real_link(from, to) : -1;
}
int __wrap_unlink(const char* path) {
  return Calls::may_change_entry("unlink", path) ? __real_unlink(path) : -1;
}
int __wrap_flock(int descriptor, int operation) {
  return Calls::is_refused("flock") ? -1 : __real_flock(descriptor, operation);
}
}
