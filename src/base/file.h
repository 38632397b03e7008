#pragma once

#include <cstdint>
#include <filesystem>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <string_view>

#include "sparsesync/bytes.h"

namespace sparsesync {

namespace fs = std::filesystem;

std::string quote_path(const fs::path& path);
// Throws NotFoundError or StoreError for `error`, an errno value. `verb` completes "cannot ...".
[[noreturn]] void fail_io(std::string_view verb, const fs::path& path, int error);

fs::path default_temporary_folder();  // TMPDIR

// Bytes, and whatever keeps them alive.
struct SharedBytes {
  Bytes bytes;
  std::shared_ptr<const void> owner;
};

SharedBytes to_shared(Buffer buffer);

// An open regular file. Reading by offset reports a file that shrank, where a mapping would crash.
// New files get the permissions that the umask allows.
class File {
 public:
  // With kReadUnlessLink, a symbolic link counts as absent.
  enum class Mode { kRead, kReadUnlessLink, kUpdate, kCreateNew, kOpenOrCreate };
  enum class Lock { kShared, kExclusive };

  File(const fs::path& path, Mode mode);
  static std::optional<File> open_if_present(const fs::path& path, Mode mode = Mode::kRead);
  // A nameless file, in TMPDIR unless a folder is given.
  static File temporary(const std::optional<fs::path>& folder);

  File(File&& other) noexcept;
  File& operator=(File&& other) noexcept;
  ~File();

  [[nodiscard]] const fs::path& path() const { return path_; }
  [[nodiscard]] int descriptor() const { return descriptor_; }
  [[nodiscard]] std::uint64_t size() const;
  // Changes whenever the file is written or replaced.
  struct Stamp {
    std::uint64_t inode = 0;
    std::int64_t bytes = 0;
    std::int64_t written_ns = 0;

    friend bool operator==(const Stamp&, const Stamp&) = default;
  };
  [[nodiscard]] Stamp stamp() const;
  // False also where the kernel will not tell: for another user's file, or on NFS.
  [[nodiscard]] bool is_open_for_writing_elsewhere() const;
  // Whether a write would also change a file of another name.
  [[nodiscard]] bool has_other_links() const;

  void read_at(std::uint64_t offset, std::span<std::uint8_t> out) const;
  [[nodiscard]] Buffer read(std::uint64_t offset, std::uint64_t length) const;
  // Refuses a file that is larger than `most_bytes`.
  [[nodiscard]] Buffer read_all(std::uint64_t most_bytes) const;
  [[nodiscard]] SharedBytes map(std::uint64_t length) const;

  // Reserves the disk space first, so that a full disk is an error here and not a crash later.
  [[nodiscard]] std::shared_ptr<std::uint8_t> map_for_writing(std::uint64_t length) const;

  void write_at(std::uint64_t offset, Bytes bytes) const;
  void copy_from(const File& other) const;
  void resize(std::uint64_t length) const;
  void sync() const;

  // Does not wait. The lock ends with the file. Throws UnsupportedError where flock is missing.
  [[nodiscard]] bool try_lock(Lock lock) const;
  void unlock() const;

 private:
  File(int descriptor, fs::path path) : descriptor_(descriptor), path_(std::move(path)) {}

  int descriptor_;
  fs::path path_;
};

}  // namespace sparsesync
