#pragma once

#include <filesystem>
#include <memory>
#include <string>

#include "base/file.h"
#include "sparsesync/store.h"
#include "store/poll_pace.h"

namespace sparsesync {

std::shared_ptr<Store> open_directory_store(const std::filesystem::path& folder);
std::shared_ptr<Store> make_memory_store(std::string name);
std::shared_ptr<Store> open_http_store(const std::string& url, const StoreOptions& options);

// An object of the directory store at `root`, even where NFS remembers it as missing.
std::optional<File> open_object(const fs::path& root, const std::string& key, File::Mode mode);

// Absent unless the URL names a folder.
std::optional<std::filesystem::path> folder_of_store(const std::string& url);

// Asks for the key at intervals, as Store::wait_for.
void poll_for(Store& store, const std::string& key, Seconds longest, PollPace& pace,
              const Deadline& deadline);

// Whether the key is one or two plain, visible names. The second throws std::invalid_argument.
[[nodiscard]] bool is_valid_key(std::string_view key);
void require_valid_key(const std::string& key);
// The part of `range` that lies within an object.
ByteRange clip(ByteRange range, std::uint64_t object_bytes);

}  // namespace sparsesync
