#include "analyze/checkpoint_steps.h"

#include <map>
#include <set>

#include "base/fail.h"
#include "base/folder.h"
#include "checkpoint/checkpoint.h"
#include "checkpoint/series.h"
#include "model/fitted_source.h"
#include "tensor/matching.h"

namespace sparsesync {
namespace {

// A run's steps are its longest series. A "final" copy or a reference model beside it is no step.
void keep_longest_series(std::vector<std::string>& names, std::vector<std::string>& notes) {
  std::map<std::string, std::vector<std::string>> series;
  for (const std::string& name : names) series[series_of(name)].push_back(name);
  std::vector<std::string> longest;
  for (const auto& entry : series) {
    if (entry.second.size() > longest.size()) longest = entry.second;
  }
  if (longest.size() < 2 || longest.size() == names.size()) return;
  std::erase_if(names, [&](auto& name) { return series_of(name) == series_of(longest[0]); });
  notes.push_back(
      fmt::format("Left out, as not named like {}: {}. To count any, list the checkpoints.",
                  quote(longest[0]), quote_some(names)));
  names = std::move(longest);
}

std::vector<fs::path> saved_in(const fs::path& folder, std::vector<std::string>& notes) {
  std::vector<std::string> names;
  if (is_folder(folder)) names = list_saved_checkpoints(folder);
  if (is_folder(folder) && names.empty()) {
    fail<NotFoundError>(
        "{} holds no stream, and no .safetensors file in it or one folder below it. List the "
        "checkpoints if they lie deeper. Pickle files, such as .bin and .pt, are never loaded: "
        "save them as safetensors.",
        quote_path(folder));
  }
  if (names.size() < 2) {
    if (names.empty()) open_checkpoint(folder);
    fail<std::invalid_argument>(
        "{} holds just one checkpoint. Name two or more, oldest first, or the folder above them",
        quote_path(folder));
  }
  keep_longest_series(names, notes);
  sort_oldest_first(names, [&](const std::string& name) {
    std::int64_t saved_ns = INT64_MAX;
    catch_damage([&] { saved_ns = saved_at_ns(Checkpoint(folder / name)); });
    return saved_ns;
  });
  // The trainer may be writing it.
  if (names.size() > 2 && catch_damage([&] { open_checkpoint(folder / names.back()); })) {
    notes.push_back(fmt::format("{} is not whole, and is left out.", quote(names.back())));
    names.pop_back();
  }
  std::vector<fs::path> paths;
  paths.reserve(names.size());
  for (const std::string& name : names) paths.push_back(folder / name);
  return paths;
}

std::optional<std::string> note_on_gaps(const std::vector<std::string>& labels) {
  for (std::size_t i = 0; i + 1 < labels.size(); ++i) {
    const std::uint64_t rise = rise_in_series(labels[i], labels[i + 1]).value_or(1);
    if (rise == 1) continue;
    return fmt::format(
        "{} and {} seem to be {} training steps apart. A single step changes fewer weights: to "
        "measure that, save a checkpoint at each sync.",
        quote(labels[i]), quote(labels[i + 1]), rise);
  }
  return std::nullopt;
}

// Paths such as "step-1/actor" and "step-2/actor" are told apart only as a whole.
std::vector<std::string> labels_of(const std::vector<fs::path>& paths) {
  std::vector<std::string> labels;
  labels.reserve(paths.size());
  for (const fs::path& path : paths) labels.push_back(name_of_checkpoint(path));
  if (std::set(labels.begin(), labels.end()).size() == labels.size()) return labels;
  return {paths.begin(), paths.end()};
}

class CheckpointSteps final : public TrainingSteps {
 public:
  CheckpointSteps(std::vector<fs::path> paths, std::vector<std::string> notes)
      : paths_(std::move(paths)),
        labels_(labels_of(paths_)),
        notes_(std::move(notes)),
        first_(paths_[0]),
        schema_(Schema::of(first_.shards())) {
    CallContext context(1, Deadline());
    for (const fs::path& path : paths_) {
      Saved saved(*this, path, context);
      saved.fitted.require_true_copies();
      for (std::string& note : saved.fitted.fit().advice("the first checkpoint", "a later one")) {
        if (std::ranges::find(notes_, note) == notes_.end()) notes_.push_back(std::move(note));
      }
    }
    if (const std::optional<std::string> note = note_on_gaps(labels_)) notes_.push_back(*note);
  }

  [[nodiscard]] const Schema& schema() const override { return schema_; }
  [[nodiscard]] std::size_t count() const override { return paths_.size() - 1; }
  [[nodiscard]] std::vector<std::string> notes() const override { return notes_; }

  void visit(std::size_t number, CallContext& context,
             const std::function<void(const TrainingStep&)>& visitor) override {
    Saved before(*this, paths_[number], context);
    Saved after(*this, paths_[number + 1], context);
    visitor({{labels_[number], labels_[number + 1]},
             TensorMap(before.fitted.source(), schema_),
             TensorMap(after.fitted.source(), schema_)});
    before.checkpoint.advance();
    after.checkpoint.advance();
  }

 private:
  // A checkpoint as the tensors of the first.
  struct Saved {
    Saved(CheckpointSteps& steps, const fs::path& path, CallContext& context)
        : checkpoint(path),
          fitted(checkpoint, fitting_to(steps.first_, steps.schema_, Additions::kLeftOut),
                 context) {
      const std::string first_name = quote_path(steps.paths_[0]);
      const std::string name = quote_path(path);
      const MismatchWording wording{first_name, name,
                                    "Name checkpoints of one model, saved in the same dtypes."};
      require_match(fitted.source().shards(), {&steps.schema_, Casting::kNone, wording});
    }

    Checkpoint checkpoint;
    FittedSource fitted;
  };

  std::vector<fs::path> paths_;
  std::vector<std::string> labels_;
  std::vector<std::string> notes_;
  Checkpoint first_;
  Schema schema_;
};

}  // namespace

std::unique_ptr<TrainingSteps> open_checkpoint_steps(std::vector<fs::path> paths,
                                                     std::optional<std::uint64_t> last) {
  std::vector<std::string> notes;
  if (paths.size() == 1) paths = saved_in(paths[0], notes);
  if (last && *last < paths.size() - 1) {
    paths.erase(paths.begin(), paths.end() - static_cast<std::ptrdiff_t>(*last + 1));
  }
  return std::make_unique<CheckpointSteps>(std::move(paths), std::move(notes));
}

}  // namespace sparsesync
