#include "checkpoint/watcher.h"

#include <algorithm>

#include "base/folder.h"
#include "checkpoint/checkpoint.h"
#include "checkpoint/side_files.h"
#include "sparsesync/error.h"

namespace sparsesync {
namespace {

constexpr std::string_view kDigits = "0123456789";
constexpr std::string_view kFolderItself = ".";

// Trainers that rename a checkpoint when it is whole give it such a name until then.
bool is_temporary_name(std::string_view name) {
  return name.starts_with('.') || name.starts_with("tmp") || name.starts_with("_tmp") ||
         name.ends_with(".tmp") || name.ends_with("_tmp") || name.ends_with("-tmp") ||
         name.ends_with(".partial") || name.ends_with(".incomplete");
}

bool is_part_of_folder(std::string_view name) {
  return name == kSingleFileName || name == "adapter_model.safetensors" ||
         name.ends_with(".json") || name.find("-of-") != std::string_view::npos;
}

bool is_whole(const fs::path& path) {
  try {
    return !Checkpoint(path).shards().empty();
  } catch (const CorruptError&) {
    return false;
  } catch (const NotFoundError&) {
    return false;
  }
}

std::string_view take_digits(std::string_view& text) {
  std::string_view digits = text.substr(0, text.find_first_not_of(kDigits));
  text.remove_prefix(digits.size());
  digits.remove_prefix(std::min(digits.find_first_not_of('0'), digits.size()));
  return digits;
}

}  // namespace

bool precedes_naturally(std::string_view a, std::string_view b) {
  const bool precedes_plainly = a < b;
  while (!a.empty() && !b.empty()) {
    if (kDigits.find(a[0]) != std::string_view::npos &&
        kDigits.find(b[0]) != std::string_view::npos) {
      const std::string_view x = take_digits(a);
      const std::string_view y = take_digits(b);
      if (x != y) return std::pair(x.size(), x) < std::pair(y.size(), y);
    } else if (a[0] != b[0]) {
      return a[0] < b[0];
    } else {
      a.remove_prefix(1);
      b.remove_prefix(1);
    }
  }
  return a.empty() && b.empty() ? precedes_plainly : a.empty();
}

CheckpointWatcher::CheckpointWatcher(fs::path folder, Seconds settle)
    : folder_(std::move(folder)), settle_(settle) {}

std::string CheckpointWatcher::name_of(const fs::path& checkpoint) const {
  return checkpoint == folder_ ? std::string(kFolderItself) : checkpoint.filename().native();
}

fs::path CheckpointWatcher::path_of(const std::string& name) const {
  return name == kFolderItself ? folder_ : folder_ / name;
}

// The folder itself counts only if it holds no others: it is then saved over, again and again.
std::vector<std::string> CheckpointWatcher::candidates() const {
  std::vector<std::string> names = list_folder(folder_);
  std::erase_if(names, [&](const std::string& name) {
    if (is_temporary_name(name)) return true;
    if (is_folder(folder_ / name)) return list_weights_files(folder_ / name).empty();
    return !is_weights_name(name) || is_part_of_folder(name);
  });
  std::sort(names.begin(), names.end(), precedes_naturally);
  if (names.empty() && !list_weights_files(folder_).empty()) names.emplace_back(kFolderItself);
  return names;
}

bool CheckpointWatcher::look_at(const std::string& name, Seconds now) {
  const fs::path path = path_of(name);
  const bool is_file = !is_folder(path);
  const fs::path folder = is_file ? folder_ : path;
  std::vector<std::string> names = is_file ? std::vector{name} : list_weights_files(path);
  if (!is_file) {
    for (std::string& side : list_side_files(path)) names.push_back(std::move(side));
  }
  Stamps files;
  Stamps weights;
  bool is_open = false;
  for (const std::string& member : names) {
    const std::optional<File> file = File::open_if_present(folder / member);
    if (!file) continue;
    files[member] = file->stamp();
    if (!is_weights_name(member)) continue;
    weights[member] = files[member];
    is_open = is_open || file->is_open_for_writing_elsewhere();
  }
  Sighting& sighting = sightings_[name];
  if (is_open || files != sighting.files) sighting.since = now;
  sighting.files = std::move(files);
  sighting.weights = std::move(weights);
  return is_open;
}

bool CheckpointWatcher::is_new(const std::string& name) const {
  const Sighting& sighting = sightings_.at(name);
  // Saving over a checkpoint file by file gives a mix of old and new until the last is written.
  for (const auto& [file, stamp] : sighting.dealt_with.value_or(Stamps())) {
    const auto current = sighting.weights.find(file);
    if (!file.ends_with(".json") && current != sighting.weights.end() && current->second == stamp) {
      return false;
    }
  }
  // The stream must not go back because a writer was slow to finish.
  return !sighting.was_passed_over;
}

std::optional<fs::path> CheckpointWatcher::poll(Seconds now) {
  const std::vector<std::string> names = candidates();
  std::erase_if(sightings_, [&](const auto& entry) {
    return std::find(names.begin(), names.end(), entry.first) == names.end();
  });
  std::optional<fs::path> ready;
  bool is_blocked = false;
  for (const std::string& name : names) {
    const bool is_open = look_at(name, now);
    if (ready || is_blocked || !is_new(name)) continue;
    // Later checkpoints wait for one that is still being written, but not for an abandoned one.
    is_blocked = is_open || now - sightings_[name].since < settle_;
    if (!is_blocked && is_whole(path_of(name))) ready = path_of(name);
  }
  return ready;
}

void CheckpointWatcher::mark_published(const fs::path& checkpoint) {
  const std::string published = name_of(checkpoint);
  for (auto& [name, sighting] : sightings_) {
    if (name != published && (sighting.dealt_with || !precedes_naturally(name, published)))
      continue;
    sighting.dealt_with = sighting.weights;
    sighting.was_passed_over = name != published && !is_whole(path_of(name));
  }
}

void CheckpointWatcher::start_after(const std::string& name, Seconds now) {
  for (const std::string& candidate : candidates()) look_at(candidate, now);
  mark_published(path_of(name));
}

void CheckpointWatcher::offer_again(const std::string& name) {
  sightings_.erase(name);
}

}  // namespace sparsesync
