#pragma once

#include <map>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "checkpoint/checkpoint.h"
#include "sparsesync/runtime.h"

namespace sparsesync {

// The keys under which a version's metadata has the save that it came from.
inline constexpr const char* kSaveNameKey = "checkpoint";
inline constexpr const char* kSaveTimeKey = "saved_ns";

// Tells one save of a checkpoint from another.
struct Save {
  std::string name;
  std::int64_t time_ns = 0;  // When its weights were last written.

  friend auto operator<=>(const Save&, const Save&) = default;
};

// Finds the checkpoints that a trainer saves into a folder, each once it is whole and at rest.
class CheckpointWatcher {
 public:
  // A checkpoint is at rest once none of its files has changed for `settle`.
  CheckpointWatcher(fs::path folder, Seconds settle);

  // Skips these saves, and the older ones that come before them.
  void skip(const std::set<Save>& published, Seconds now);
  // As of the last poll or skip.
  [[nodiscard]] bool has_seen_any() const { return !order_.empty(); }

  // The name of the oldest checkpoint that is ready. It is offered again until it is marked.
  std::optional<std::string> poll(Seconds now);
  [[nodiscard]] fs::path path_of(const std::string& name) const;
  void mark_published(const std::string& name);

 private:
  using Stamps = std::map<std::string, File::Stamp>;

  struct Sighting {
    Stamps files;
    Stamps weights;
    std::int64_t written_ns = 0;
    Seconds since{0};
    bool is_open = false;
    std::optional<Stamps> dealt_with;  // The weights, when they were published or passed over.
    bool was_unfinished = false;       // When it was passed over.
  };

  void look(Seconds now);
  void look_at(const std::string& name, Seconds now);
  void pass_over(const std::string& name);
  [[nodiscard]] static bool is_new(const Sighting& sighting);

  fs::path folder_;
  Seconds settle_;
  std::map<std::string, Sighting> sightings_;
  std::vector<std::string> order_;
};

}  // namespace sparsesync
