#pragma once

#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "base/file.h"
#include "follow/worker_state.h"
#include "format/records.h"
#include "sparsesync/runtime.h"

namespace sparsesync {

// An object that stays as it is for as long as it is held, even if it is removed or replaced.
class HeldObject {
 public:
  explicit HeldObject(File file);
  explicit HeldObject(Buffer bytes);

  [[nodiscard]] std::uint64_t size() const { return size_; }
  // Differs between two states of one object.
  [[nodiscard]] const std::string& tag() const { return tag_; }
  [[nodiscard]] Buffer read(std::uint64_t offset, std::uint64_t length) const;

 private:
  std::shared_ptr<const File> file_;
  SharedBytes memory_;
  std::uint64_t size_;
  std::string tag_;
};

struct Lookup {
  std::optional<HeldObject> content;
  bool is_pending = false;  // It is still on its way here.
};

struct Metric {
  template <typename Number>
  Metric(std::string full_name, std::string meaning, const Number& number)
      : name(std::move(full_name)), help(std::move(meaning)), value(static_cast<double>(number)) {}

  std::string name;  // With its labels. A counter's ends in _total.
  std::string help;
  double value;
};

// What a server serves. Any thread may call.
class ObjectSource {
 public:
  virtual ~ObjectSource() = default;

  // Throws StoreError if it cannot tell.
  virtual Lookup open(const std::string& key, const Deadline& deadline) = 0;
  // Returns early only once the key exists or, for a bucket, once its version is committed.
  virtual void wait_for(const std::string& key, Seconds longest, const Deadline& deadline) = 0;
  virtual std::vector<Metric> metrics() = 0;
  // For 'sparsesync status'.
  virtual std::vector<WorkerState> workers() = 0;
};

Metric version_metric(std::uint64_t version);
// A server, as a worker that holds `head`, which may be null.
WorkerState state_at(const ManifestPtr& head);

}  // namespace sparsesync
