#pragma once

#include <map>
#include <optional>
#include <string>
#include <vector>

#include "base/file.h"
#include "sparsesync/runtime.h"

namespace sparsesync {

// "step-9" comes before "step-10".
[[nodiscard]] bool precedes_naturally(std::string_view a, std::string_view b);

// Finds the checkpoints that a trainer saves into a folder, each once it is whole and at rest.
class CheckpointWatcher {
 public:
  // A checkpoint is at rest once none of its files has changed for `settle`.
  CheckpointWatcher(fs::path folder, Seconds settle);

  // Skips the checkpoints up to this name, unless they are saved anew.
  void start_after(const std::string& name, Seconds now);
  // What a checkpoint is called in the stream's metadata, and the reverse.
  [[nodiscard]] std::string name_of(const fs::path& checkpoint) const;
  [[nodiscard]] fs::path path_of(const std::string& name) const;

  // The oldest checkpoint that is ready, if any. It is offered again until it is marked.
  std::optional<fs::path> poll(Seconds now);
  void mark_published(const fs::path& checkpoint);
  // Makes a checkpoint count as new, although start_after skipped it.
  void offer_again(const std::string& name);

 private:
  using Stamps = std::map<std::string, File::Stamp>;

  struct Sighting {
    Stamps files;
    Stamps weights;
    Seconds since{0};
    std::optional<Stamps> dealt_with;  // The weights, when they were published or passed over.
    bool was_passed_over = false;      // For being unfinished.
  };

  [[nodiscard]] std::vector<std::string> candidates() const;
  // Updates the sighting, and returns whether a file is open for writing.
  bool look_at(const std::string& name, Seconds now);
  [[nodiscard]] bool is_new(const std::string& name) const;

  fs::path folder_;
  Seconds settle_;
  std::map<std::string, Sighting> sightings_;
};

}  // namespace sparsesync
