#include "publish/version_files.h"

#include "base/fail.h"
#include "base/folder.h"
#include "checkpoint/file_style.h"
#include "checkpoint/side_files.h"
#include "model/casts.h"
#include "model/config.h"
#include "model/model_facts.h"

namespace sparsesync {
namespace {

std::string default_name(const std::string& name) {
  return std::string(kDefaultPrefix) + name;
}

bool has_other_shapes(const Schema& schema, const Schema& before) {
  return std::ranges::any_of(schema.tensors(), [&](const TensorSpec& tensor) {
    const std::optional<std::size_t> earlier = before.find(tensor.name);
    return earlier && before[*earlier].shape != tensor.shape;
  });
}

void advise_on_losses(const Schema& schema, const Schema& before, Advice& advice) {
  std::vector<std::string> lost;
  for (const TensorSpec& tensor : before.tensors()) {
    if (!schema.find(tensor.name)) lost.push_back(tensor.name);
  }
  if (!lost.empty())
    advice.add(fmt::format("{}: not in the full version, and so no longer in the stream.",
                           quote_some(lost)));
}

void edit_config(Buffer& config, const VersionFacts& version, bool has_changed, bool is_inherited) {
  const std::optional<DType> sent = main_dtype(version.schema.whole_shards());
  if (sent && (has_changed || sent != main_dtype(version.weights.shards())))
    set_config_dtype(config, *sent);
  const auto is_fp8 = [](const Schema& schema) {
    return QuantizationPlan::of_checkpoint(schema, Json()).has_value();
  };
  if (version.plan != nullptr) {
    set_quantization_config(config, version.plan->config_for(version.schema));
  } else if (has_changed && is_inherited && is_fp8(*version.before) && !is_fp8(version.schema)) {
    set_quantization_config(config, Json());
  }
}

}  // namespace

SideFiles read_folder_files(const fs::path& folder, Advice& advice) {
  if (!is_folder(folder)) fail_io("list", folder, ENOENT);
  if (const std::vector<std::string> left_out = list_left_out_folders(folder); !left_out.empty()) {
    advice.add(
        fmt::format("the subfolders {} of the checkpoint are left out.", quote_some(left_out)));
  }
  return read_side_files(folder);
}

void complete_files(SideFiles& files, const VersionFacts& version,
                    const std::function<SideFiles()>& read_tips, Advice& advice) {
  const bool starts = version.is_full || version.before == nullptr;
  const bool has_changed =
      version.is_full && version.before != nullptr && *version.before != version.schema;
  const auto* fitted = dynamic_cast<const FittedSource*>(&version.weights);
  const auto* checkpoint =
      dynamic_cast<const Checkpoint*>(fitted != nullptr ? &fitted->weights() : &version.weights);
  const ModelFacts* model = starts ? facts_of(version.weights) : nullptr;
  const FileStyle style = starts && checkpoint != nullptr ? style_of(*checkpoint) : FileStyle();
  if (checkpoint != nullptr && !checkpoint->listing().others.empty()) {
    advice.add(fmt::format("{}: left out, since a loader would not read that beside {}.",
                           quote_some(checkpoint->listing().others),
                           quote(checkpoint->listing().files.at(0))));
  }
  if (has_changed) advise_on_losses(version.schema, *version.before, advice);

  // A full version's files replace all of the stream's, so those that are to stay must be in them.
  const bool inherits = files.empty() && version.before != nullptr &&
                        (has_changed || model != nullptr || style != FileStyle() ||
                         (version.plan != nullptr && version.is_first_publish));
  if (inherits) files = read_tips();
  if (starts && checkpoint != nullptr) add_style_file(style, files);
  for (auto& [name, content] : model != nullptr ? model->config_files() : SideFiles()) {
    if (!files.contains(name)) {
      files[default_name(name)] = std::move(content);
    } else if (inherits && has_changed && name == kConfigName) {
      files[name] = std::move(content);
    }
  }
  for (const std::string& name : {std::string(kConfigName), default_name(kConfigName)}) {
    if (!files.contains(name)) continue;
    edit_config(files[name], version, has_changed, inherits);
    if (inherits && has_changed && model == nullptr &&
        has_other_shapes(version.schema, *version.before)) {
      advice.add(
          "the shapes have changed, and the stream's config.json may no longer fit them. Publish "
          "the model itself, or a checkpoint folder.");
    }
  }
}

}  // namespace sparsesync
