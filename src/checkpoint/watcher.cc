#include "checkpoint/watcher.h"

#include <algorithm>

#include "base/fail.h"
#include "base/folder.h"
#include "checkpoint/series.h"
#include "checkpoint/side_files.h"

namespace sparsesync {
namespace {

// Null unless it is whole.
std::unique_ptr<Checkpoint> open_whole(const fs::path& path) {
  std::unique_ptr<Checkpoint> checkpoint;
  if (catch_damage([&] { checkpoint = std::make_unique<Checkpoint>(path); })) return nullptr;
  return checkpoint->shards().empty() ? nullptr : std::move(checkpoint);
}

}  // namespace

CheckpointWatcher::CheckpointWatcher(fs::path folder, Seconds settle)
    : folder_(std::move(folder)), settle_(settle) {}

fs::path CheckpointWatcher::path_of(const std::string& name) const {
  return name == kFolderItself ? folder_ : folder_ / name;
}

void CheckpointWatcher::look(Seconds now) {
  order_ = list_saved_checkpoints(folder_);
  std::erase_if(sightings_, [&](const auto& entry) {
    return !std::binary_search(order_.begin(), order_.end(), entry.first);
  });
  for (const std::string& name : order_) look_at(name, now);
  sort_oldest_first(order_, [&](const std::string& name) { return sightings_[name].written_ns; });
}

void CheckpointWatcher::look_at(const std::string& name, Seconds now) {
  const fs::path path = path_of(name);
  const bool is_file = !is_folder(path);
  std::vector<std::string> names = is_file ? std::vector{name} : list_weights_files(path);
  if (!is_file) {
    for (const std::string& side : list_side_files(path)) names.push_back(side_file_path(side));
  }
  Sighting seen;
  for (const std::string& member : names) {
    const std::optional<File> file = File::open_if_present((is_file ? folder_ : path) / member);
    if (!file) continue;
    const File::Stamp stamp = seen.files[member] = file->stamp();
    if (!is_weights_name(member)) continue;
    seen.weights[member] = stamp;
    seen.written_ns = std::max(seen.written_ns, stamp.written_ns);
    seen.is_open = seen.is_open || file->is_open_for_writing_elsewhere();
  }
  Sighting& known = sightings_[name];
  seen.since = seen.is_open || seen.files != known.files ? now : known.since;
  seen.dealt_with = std::move(known.dealt_with);
  seen.was_unfinished = known.was_unfinished;
  known = std::move(seen);
}

bool CheckpointWatcher::is_new(const Sighting& sighting) {
  // Saving over a checkpoint file by file gives a mix of old and new until the last is written.
  for (const auto& [file, stamp] : sighting.dealt_with.value_or(Stamps())) {
    const auto current = sighting.weights.find(file);
    if (!file.ends_with(".json") && current != sighting.weights.end() && current->second == stamp) {
      return false;
    }
  }
  // The stream must not go back because a writer was slow to finish.
  return !sighting.was_unfinished;
}

std::optional<std::string> CheckpointWatcher::poll(Seconds now) {
  look(now);
  for (const std::string& name : order_) {
    const Sighting& sighting = sightings_[name];
    if (!is_new(sighting)) continue;
    // Later checkpoints wait for one that is still being written, but not for an abandoned one.
    if (sighting.is_open || now - sighting.since < settle_) break;
    if (open_whole(path_of(name))) return name;
  }
  return std::nullopt;
}

void CheckpointWatcher::pass_over(const std::string& name) {
  Sighting& sighting = sightings_[name];
  if (sighting.dealt_with) return;
  sighting.dealt_with = sighting.weights;
  sighting.was_unfinished = !open_whole(path_of(name));
}

void CheckpointWatcher::mark_published(const std::string& name) {
  for (auto earlier = order_.begin(); earlier != order_.end() && *earlier != name; ++earlier) {
    pass_over(*earlier);
  }
  sightings_[name].dealt_with = sightings_[name].weights;
}

void CheckpointWatcher::skip(const std::set<Save>& published, Seconds now) {
  look(now);
  std::int64_t newest_ns = INT64_MIN;
  for (auto name = order_.rbegin(); name != order_.rend(); ++name) {
    const std::unique_ptr<Checkpoint> checkpoint = open_whole(path_of(*name));
    const std::int64_t written_ns = sightings_[*name].written_ns;
    if (checkpoint && published.contains({*name, saved_at_ns(*checkpoint)})) {
      newest_ns = std::max(newest_ns, written_ns);
    }
    if (written_ns <= newest_ns) pass_over(*name);
  }
}

}  // namespace sparsesync
