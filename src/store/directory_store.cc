#include "base/fail.h"
#include "base/folder.h"
#include "store/builtin.h"

namespace sparsesync {
namespace {

// Drafts lie in the root, which has few entries and so is cheap to sweep.
class DirectoryStore final : public Store {
 public:
  explicit DirectoryStore(const fs::path& root) : name_(root), root_(fs::absolute(root)) {
    if (is_present(root_) && !is_folder(root_)) {
      fail<UnsupportedError>("{} is a file, and a store is a folder. Check the arguments.",
                             quote(name_));
    }
  }

  [[nodiscard]] std::string name() const override { return name_; }
  // Enough to hide a flush. Each one more holds another bucket in memory.
  [[nodiscard]] int parallel_transfers() const override { return 2; }

  std::optional<Buffer> get(const std::string& key, ByteRange range,
                            const Deadline& /*deadline*/) override {
    std::optional<File> file = open_object(root_, key, File::Mode::kRead);
    if (!file) return std::nullopt;
    range = clip(range, file->size());
    return file->read(range.offset, range.length);
  }

  void put(const std::string& key, Bytes content, const Deadline& /*deadline*/) override {
    const fs::path path = path_of(key);
    make_folders(path.parent_path());
    replace_file(path, content, root_);
  }

  bool create(const std::string& key, Bytes content, const Deadline& /*deadline*/) override {
    const fs::path path = path_of(key);
    make_folders(path.parent_path());
    sweep_drafts(root_);
    DraftFile draft(root_);
    draft.file().write_at(0, content);
    return draft.create(path);
  }

  std::vector<ObjectInfo> list(const std::string& folder, const Deadline& /*deadline*/) override {
    const fs::path path = path_of(folder);
    std::vector<ObjectInfo> found;
    for (const std::string& name : list_folder(path)) {
      std::error_code error;
      const std::uint64_t bytes = fs::file_size(path / name, error);
      if (!error && !name.starts_with('.')) found.push_back({fs::path(folder) / name, bytes});
    }
    return found;
  }

  void remove(const std::string& key, const Deadline& /*deadline*/) override {
    remove_file(path_of(key));
  }

 private:
  [[nodiscard]] fs::path path_of(const std::string& key) const {
    require_valid_key(key);
    return root_ / key;
  }

  std::string name_;
  fs::path root_;
};

}  // namespace

std::optional<File> open_object(const fs::path& root, const std::string& key, File::Mode mode) {
  require_valid_key(key);
  const fs::path path = root / key;
  if (std::optional<File> file = File::open_if_present(path, mode)) return file;
  revalidate_folder(root.parent_path());
  revalidate_folder(root);
  revalidate_folder(path.parent_path());
  return File::open_if_present(path, mode);
}

std::shared_ptr<Store> open_directory_store(const fs::path& folder) {
  return std::make_shared<DirectoryStore>(folder);
}

}  // namespace sparsesync
