#include "base/file.h"

#include <fcntl.h>
#include <linux/magic.h>
#include <sys/file.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <sys/vfs.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <csignal>
#include <cstdlib>
#include <system_error>
#include <utility>

#include "base/bounds.h"
#include "base/fail.h"

namespace sparsesync {
namespace {

constexpr std::int64_t kCifsMagic = 0xFF534D42;
constexpr std::int64_t kSmb2Magic = 0xFE534D42;

int open_flags(File::Mode mode) {
  // Without O_NONBLOCK, opening a named pipe would hang.
  const int always = O_CLOEXEC | O_NONBLOCK;
  if (mode == File::Mode::kRead) return always | O_RDONLY;
  if (mode == File::Mode::kReadUnlessLink) return always | O_RDONLY | O_NOFOLLOW;
  if (mode == File::Mode::kUpdate) return always | O_RDWR;
  return always | O_RDWR | O_CREAT | (mode == File::Mode::kCreateNew ? O_EXCL : 0);
}

struct stat status_of(int descriptor, const fs::path& path) {
  struct stat status {};
  if (::fstat(descriptor, &status) != 0) fail_io("examine", path, errno);
  return status;
}

File open_or_fail(const fs::path& path, File::Mode mode) {
  std::optional<File> file = File::open_if_present(path, mode);
  if (!file) fail_io("open", path, ENOENT);
  return std::move(*file);
}

}  // namespace

std::string quote_path(const fs::path& path) {
  return quote(path.native());
}

void fail_io(std::string_view verb, const fs::path& path, int error) {
  const std::string message = fmt::format("cannot {} {}: {}.", verb, quote_path(path),
                                          std::generic_category().message(error));
  if (error == ENOENT) throw NotFoundError(message + " Check the path.");
  const bool full = error == ENOSPC || error == EDQUOT;
  throw StoreError(full ? message + " Free some space and try again." : message);
}

fs::path default_temporary_folder() {
  const char* from_environment = ::secure_getenv("TMPDIR");
  return from_environment != nullptr && *from_environment != '\0' ? from_environment : "/tmp";
}

SharedBytes to_shared(Buffer buffer) {
  auto owner = std::make_shared<const Buffer>(std::move(buffer));
  return {*owner, owner};
}

File::File(const fs::path& path, Mode mode) : File(open_or_fail(path, mode)) {}

std::optional<File> File::open_if_present(const fs::path& path, Mode mode) {
  const int descriptor = ::open(path.c_str(), open_flags(mode), 0666);
  if (descriptor < 0) {
    if (errno == ENOENT || (errno == ELOOP && mode == Mode::kReadUnlessLink)) return std::nullopt;
    fail_io("open", path, errno);
  }
  File file(descriptor, path);
  if (!S_ISREG(status_of(descriptor, path).st_mode)) {
    fail<StoreError>("cannot open {}: it is not a regular file.", quote_path(path));
  }
  return file;
}

File File::temporary(const std::optional<fs::path>& folder) {
  const fs::path parent = folder.value_or(default_temporary_folder());
  std::string name = parent / "sparsesync-XXXXXX";
  const int descriptor = ::mkostemp(name.data(), O_CLOEXEC);
  if (descriptor < 0) fail_io("create a temporary file in", parent, errno);
  ::unlink(name.c_str());
  return {descriptor, name};
}

File::File(File&& other) noexcept
    : descriptor_(std::exchange(other.descriptor_, -1)), path_(std::move(other.path_)) {}

File& File::operator=(File&& other) noexcept {
  std::swap(descriptor_, other.descriptor_);
  std::swap(path_, other.path_);
  return *this;
}

File::~File() {
  if (descriptor_ >= 0) ::close(descriptor_);
}

std::uint64_t File::size() const {
  return static_cast<std::uint64_t>(status_of(descriptor_, path_).st_size);
}

File::Stamp File::stamp() const {
  const struct stat status = status_of(descriptor_, path_);
  return {
      status.st_ino, status.st_size,
      static_cast<std::int64_t>(static_cast<std::uint64_t>(status.st_mtim.tv_sec) * 1'000'000'000 +
                                static_cast<std::uint64_t>(status.st_mtim.tv_nsec))};
}

bool File::is_open_for_writing_elsewhere() const {
  // NFS refuses every lease that its server has not delegated, which would read as a writer.
  struct statfs system {};
  if (::fstatfs(descriptor_, &system) != 0 || system.f_type == NFS_SUPER_MAGIC ||
      system.f_type == kCifsMagic || system.f_type == kSmb2Magic) {
    return false;
  }
  // A writer that comes during the lease raises a signal. This one is ignored by default.
  ::fcntl(descriptor_, F_SETSIG, SIGURG);
  if (::fcntl(descriptor_, F_SETLEASE, F_RDLCK) != 0) return errno == EAGAIN;
  ::fcntl(descriptor_, F_SETLEASE, F_UNLCK);
  return false;
}

bool File::has_other_links() const {
  std::error_code ignored;
  return fs::is_symlink(path_, ignored) || status_of(descriptor_, path_).st_nlink > 1;
}

void File::read_at(std::uint64_t offset, std::span<std::uint8_t> out) const {
  while (!out.empty()) {
    const ssize_t count = ::pread(descriptor_, out.data(), out.size(), static_cast<off_t>(offset));
    if (count < 0 && errno == EINTR) continue;
    if (count < 0) fail_io("read", path_, errno);
    if (count == 0) {
      fail<CorruptError>("{} shrank while it was being read. Wait for its writer to finish.",
                         quote_path(path_));
    }
    offset += static_cast<std::uint64_t>(count);
    out = out.subspan(static_cast<std::size_t>(count));
  }
}

Buffer File::read(std::uint64_t offset, std::uint64_t length) const {
  Buffer out(length);
  read_at(offset, out);
  return out;
}

Buffer File::read_all(std::uint64_t most_bytes) const {
  const std::uint64_t length = size();
  if (length > most_bytes) {
    fail<UnsupportedError>("{} has {} bytes, above the limit of {}.", quote_path(path_), length,
                           most_bytes);
  }
  return read(0, length);
}

SharedBytes File::map(std::uint64_t length) const {
  if (length == 0) return {};
  void* address = ::mmap(nullptr, length, PROT_READ, MAP_SHARED, descriptor_, 0);
  if (address == MAP_FAILED) fail_io("map", path_, errno);  // NOLINT(performance-no-int-to-ptr)
  const std::shared_ptr<void> owner(address, [length](void* start) { ::munmap(start, length); });
  return {Bytes(static_cast<const std::uint8_t*>(address), length), owner};
}

std::shared_ptr<std::uint8_t> File::map_for_writing(std::uint64_t length) const {
  const int error = ::posix_fallocate(descriptor_, 0, static_cast<off_t>(length));
  if (error != 0) fail_io("reserve space for", path_, error);
  void* address = ::mmap(nullptr, length, PROT_READ | PROT_WRITE, MAP_SHARED, descriptor_, 0);
  if (address == MAP_FAILED) fail_io("map", path_, errno);  // NOLINT(performance-no-int-to-ptr)
  return {static_cast<std::uint8_t*>(address), [length](void* start) { ::munmap(start, length); }};
}

void File::write_at(std::uint64_t offset, Bytes bytes) const {
  while (!bytes.empty()) {
    const ssize_t count =
        ::pwrite(descriptor_, bytes.data(), bytes.size(), static_cast<off_t>(offset));
    if (count < 0 && errno == EINTR) continue;
    if (count <= 0) fail_io("write", path_, count < 0 ? errno : EIO);
    offset += static_cast<std::uint64_t>(count);
    bytes = bytes.subspan(static_cast<std::size_t>(count));
  }
}

void File::copy_from(const File& other) const {
  const std::uint64_t length = other.size();
  for (std::uint64_t at = 0; at < length; at += limits::kMiB) {
    write_at(at, other.read(at, std::min(limits::kMiB, length - at)));
  }
}

void File::resize(std::uint64_t length) const {
  if (::ftruncate(descriptor_, static_cast<off_t>(length)) != 0) fail_io("resize", path_, errno);
}

void File::sync() const {
  if (::fsync(descriptor_) != 0) fail_io("flush", path_, errno);
}

bool File::try_lock(Lock lock) const {
  if (::flock(descriptor_, (lock == Lock::kShared ? LOCK_SH : LOCK_EX) | LOCK_NB) == 0) return true;
  if (errno == EWOULDBLOCK || errno == EINTR) return false;
  fail<UnsupportedError>("cannot lock {}: its file system lacks flock. Use a local disk or tmpfs.",
                         quote_path(path_));
}

void File::unlock() const {
  ::flock(descriptor_, LOCK_UN);
}

}  // namespace sparsesync
