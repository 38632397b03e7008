#include "checkpoint/watcher.h"

#include <algorithm>

#include "base/fail.h"
#include "base/folder.h"
#include "checkpoint/side_files.h"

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
  return name == kSingleFileName || name == kAdapterFileName || name.ends_with(".json") ||
         name.find("-of-") != std::string_view::npos;
}

// Null unless it is whole.
std::unique_ptr<Checkpoint> open_whole(const fs::path& path) {
  std::unique_ptr<Checkpoint> checkpoint;
  if (catch_damage([&] { checkpoint = std::make_unique<Checkpoint>(path); })) return nullptr;
  return checkpoint->shards().empty() ? nullptr : std::move(checkpoint);
}

bool holds_weights(const fs::path& folder) {
  try {
    return !list_weights_files(folder).empty();
  } catch (const StoreError&) {
    return false;  // Such as lost+found.
  }
}

// The folder itself counts only if it holds no others: it is then saved over, again and again.
std::vector<std::string> candidates_in(const fs::path& folder) {
  std::vector<std::string> names = list_folder(folder);
  std::erase_if(names, [&](const std::string& name) {
    if (is_temporary_name(name)) return true;
    if (is_folder(folder / name)) return !holds_weights(folder / name);
    return !is_weights_name(name) || is_part_of_folder(name);
  });
  if (names.empty() && holds_weights(folder)) names.emplace_back(kFolderItself);
  return names;
}

// A name without its numbers, and the numbers in a form that sorts by value.
struct NameParts {
  std::string series;
  std::vector<std::pair<std::size_t, std::string_view>> numbers;
};

NameParts split_name(std::string_view name) {
  NameParts parts;
  while (!name.empty()) {
    std::string_view digits = name.substr(0, name.find_first_not_of(kDigits));
    parts.series += digits.empty() ? name[0] : '/';
    name.remove_prefix(std::max<std::size_t>(digits.size(), 1));
    if (digits.empty()) continue;
    digits.remove_prefix(std::min(digits.find_first_not_of('0'), digits.size()));
    parts.numbers.emplace_back(digits.size(), digits);
  }
  return parts;
}

}  // namespace

bool is_earlier_in_series(std::string_view a, std::string_view b) {
  const NameParts first = split_name(a);
  const NameParts second = split_name(b);
  return first.series == second.series && first.numbers < second.numbers;
}

std::int64_t saved_at_ns(const Checkpoint& checkpoint) {
  std::int64_t newest = 0;
  for (const Checkpoint::Member& member : checkpoint.members()) {
    newest = std::max(newest, member.stamp.written_ns);
  }
  return newest;
}

CheckpointWatcher::CheckpointWatcher(fs::path folder, Seconds settle)
    : folder_(std::move(folder)), settle_(settle) {}

fs::path CheckpointWatcher::path_of(const std::string& name) const {
  return name == kFolderItself ? folder_ : folder_ / name;
}

// Numbers order a series, and time orders one series against another: "initial", then "step-9" and
// "step-10", then "final".
void CheckpointWatcher::look(Seconds now) {
  order_ = candidates_in(folder_);
  std::erase_if(sightings_, [&](const auto& entry) {
    return !std::binary_search(order_.begin(), order_.end(), entry.first);
  });
  std::map<std::string, std::int64_t> began_ns;
  for (const std::string& name : order_) {
    look_at(name, now);
    std::int64_t& began = began_ns.try_emplace(split_name(name).series, INT64_MAX).first->second;
    began = std::min(began, sightings_[name].written_ns);
  }
  const auto place = [&](const std::string& name) {
    const NameParts parts = split_name(name);
    return std::tuple(began_ns[parts.series], parts.series, parts.numbers);
  };
  std::stable_sort(order_.begin(), order_.end(),
                   [&](const std::string& a, const std::string& b) { return place(a) < place(b); });
}

void CheckpointWatcher::look_at(const std::string& name, Seconds now) {
  const fs::path path = path_of(name);
  const bool is_file = !is_folder(path);
  std::vector<std::string> names = is_file ? std::vector{name} : list_weights_files(path);
  if (!is_file) {
    for (std::string& side : list_side_files(path)) names.push_back(std::move(side));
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
