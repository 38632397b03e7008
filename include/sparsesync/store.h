#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "sparsesync/bytes.h"
#include "sparsesync/runtime.h"

namespace sparsesync {

struct ByteRange {
  std::uint64_t offset = 0;
  std::uint64_t length = 0;
};

struct ObjectInfo {
  std::string key;
  std::uint64_t bytes = 0;
};

// Named objects, each visible whole or not at all. Keys are relative paths of at most two parts.
// Any thread may call. A failure is a StoreError, and may still have taken effect.
class Store {
 public:
  virtual ~Store() = default;

  // For messages. It must hold no secret.
  [[nodiscard]] virtual std::string name() const = 0;

  // The part of the range that the object has, or nothing if there is no such object.
  virtual std::optional<Buffer> get(const std::string& key, ByteRange range,
                                    const Deadline& deadline) = 0;

  // Returns once `key` may exist, or after `longest`. Returning early is allowed. This one polls.
  virtual void wait_for(const std::string& key, Seconds longest, const Deadline& deadline);

  // How many buckets to move at once, on other threads, while the caller encodes or decodes. With
  // none, the caller moves them itself, one after another.
  [[nodiscard]] virtual int parallel_transfers() const { return 0; }
  // How many to read at once where waiting costs more than bytes do: those of many writers, or
  // small parts of them.
  [[nodiscard]] virtual int parallel_small_reads() const { return parallel_transfers(); }

  // A read-only store keeps these four, which throw UnsupportedError.
  virtual void put(const std::string& key, Bytes content, const Deadline& deadline);
  // False if the object exists. Of racing calls, exactly one succeeds.
  virtual bool create(const std::string& key, Bytes content, const Deadline& deadline);
  // The objects under `folder/`, sorted by key.
  virtual std::vector<ObjectInfo> list(const std::string& folder, const Deadline& deadline);
  // Removing an absent object is no error.
  virtual void remove(const std::string& key, const Deadline& deadline);
};

using StoreOptions = std::map<std::string, std::string>;
using StoreFactory = std::function<std::shared_ptr<Store>(const std::string&, const StoreOptions&)>;

// A directory path, file://PATH, memory://NAME (shared within the process while it is in use), an
// http:// or https:// URL, or a URL of a registered scheme. docs/stores.md lists the options.
std::shared_ptr<Store> open_store(const std::string& url, const StoreOptions& options = {});
void register_store(const std::string& scheme, StoreFactory factory);

}  // namespace sparsesync
