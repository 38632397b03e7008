#include "analyze/checkpoint_steps.h"

#include <set>

#include "base/fail.h"
#include "base/folder.h"
#include "checkpoint/checkpoint.h"
#include "checkpoint/series.h"
#include "delta/intake.h"

namespace sparsesync {
namespace {

std::vector<fs::path> saved_in(const fs::path& folder) {
  std::vector<std::string> names;
  if (is_folder(folder)) names = list_saved_checkpoints(folder);
  if (names.size() < 2) {
    if (is_folder(folder) && names.empty()) {
      fail<NotFoundError>(
          "{} holds no stream, and no .safetensors file in it or one folder below it. Name the "
          "folder that checkpoints are saved into.",
          quote_path(folder));
    }
    if (names.empty()) open_checkpoint(folder);
    fail<std::invalid_argument>(
        "{} holds just one checkpoint. Name two or more, oldest first, or the folder above them",
        quote_path(folder));
  }
  sort_oldest_first(names,
                    [&](const auto& name) { return saved_at_ns(Checkpoint(folder / name)); });
  std::vector<fs::path> paths;
  paths.reserve(names.size());
  for (const std::string& name : names) paths.push_back(folder / name);
  return paths;
}

// Paths such as "step-1/actor" and "step-2/actor" are told apart only as a whole.
std::vector<std::string> labels_of(const std::vector<fs::path>& paths) {
  std::vector<std::string> labels;
  labels.reserve(paths.size());
  for (const fs::path& path : paths) labels.push_back(name_of_checkpoint(path));
  if (std::set(labels.begin(), labels.end()).size() == labels.size()) return labels;
  return {paths.begin(), paths.end()};
}

class CheckpointSteps final : public Steps {
 public:
  explicit CheckpointSteps(std::vector<fs::path> paths)
      : paths_(std::move(paths)),
        labels_(labels_of(paths_)),
        schema_(Schema::of(Checkpoint(paths_[0]).shards())) {
    for (const fs::path& path : paths_) open(path);
  }

  [[nodiscard]] const Schema& schema() const override { return schema_; }
  [[nodiscard]] std::size_t count() const override { return paths_.size() - 1; }

  [[nodiscard]] std::vector<std::string> notes() const override {
    for (std::size_t i = 0; i < count(); ++i) {
      const std::uint64_t rise = rise_in_series(labels_[i], labels_[i + 1]).value_or(1);
      if (rise == 1) continue;
      return {fmt::format(
          "{} and {} seem to be {} training steps apart. A single step changes fewer weights: to "
          "measure that, save a checkpoint at each sync.",
          quote(labels_[i]), quote(labels_[i + 1]), rise)};
    }
    return {};
  }

  void visit(std::size_t number, Work& /*work*/,
             const std::function<void(const Step&)>& visitor) override {
    const std::unique_ptr<Checkpoint> before = open(paths_[number]);
    const std::unique_ptr<Checkpoint> after = open(paths_[number + 1]);
    visitor({{labels_[number], labels_[number + 1]},
             Layout(*before, schema_),
             Layout(*after, schema_)});
    before->advance();
    after->advance();
  }

 private:
  std::unique_ptr<Checkpoint> open(const fs::path& path) const {
    auto checkpoint = std::make_unique<Checkpoint>(path);
    const std::string first_name = quote_path(paths_[0]);
    const std::string name = quote_path(path);
    const Sides sides{first_name, name, "Name checkpoints of one model, saved in the same dtypes."};
    require_expected(checkpoint->shards(), {&schema_, Casting::kNone, sides});
    return checkpoint;
  }

  std::vector<fs::path> paths_;
  std::vector<std::string> labels_;
  Schema schema_;
};

}  // namespace

std::unique_ptr<Steps> open_checkpoint_steps(std::vector<fs::path> paths,
                                             std::optional<std::uint64_t> last) {
  if (paths.size() == 1) paths = saved_in(paths[0]);
  if (last && *last < paths.size() - 1) {
    paths.erase(paths.begin(), paths.end() - static_cast<std::ptrdiff_t>(*last + 1));
  }
  return std::make_unique<CheckpointSteps>(std::move(paths));
}

}  // namespace sparsesync
