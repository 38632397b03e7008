#include "follow/sglang_reload.h"

#include <algorithm>
#include <fstream>

#include "base/fail.h"
#include "base/folder.h"
#include "model/names.h"

namespace sparsesync {
namespace {

constexpr const char* kPausedLabel = "unverified, and paused by sparsesync";
constexpr const char* kUsePlugin = "Install sparsesync beside SGLang, for its plug-in.";

bool is_above_one(const Json& info, const char* key) {
  return info.contains(key) && info[key].is_number() && info[key] > 1;
}

std::string text_in(const Json& object, const char* key) {
  return object.contains(key) && object[key].is_string() ? object[key].get<std::string>() : "";
}

void require_one_folder(const Json& info) {
  if (is_above_one(info, "nnodes")) {
    fail<UnsupportedError>("it spans several hosts, and only one of them has the mirror. {}",
                           kUsePlugin);
  }
  const std::string draft = text_in(info, "speculative_draft_model_path");
  if (!draft.empty() && draft != text_in(info, "model_path")) {
    fail<UnsupportedError>("it would load the mirror into its draft model {} too. {}", quote(draft),
                           kUsePlugin);
  }
}

// The folder itself, or where the Hub's client keeps that model.
fs::path started_from(const Json& info) {
  std::string model = text_in(info, "model_path");
  if (model.empty() || is_folder(model)) return model;
  const auto place = [](const char* variable, const char* below) {
    const char* value = ::secure_getenv(variable);
    return value != nullptr ? fs::path(value) / below : fs::path();
  };
  fs::path cache = place("HF_HUB_CACHE", "");
  if (cache.empty()) cache = place("HF_HOME", "hub");
  if (cache.empty()) cache = place("HOME", ".cache/huggingface/hub");
  if (const std::size_t slash = model.find('/'); slash != std::string::npos)
    model.replace(slash, 1, "--");
  cache /= "models--" + model;
  std::string revision = text_in(info, "revision");
  std::ifstream(cache / "refs" / (revision.empty() ? "main" : revision)) >> revision;
  return cache / "snapshots" / revision;
}

}  // namespace

void set_sglang_label(ServerApi& admin, const std::string& text, const Deadline& deadline) {
  admin.send("update_weight_version", Json{{"new_version", text}, {"abort_all_requests", false}},
             deadline);
}

RankStatus SglangReload::answer(const RankRequest& request, const Json& info,
                                const Deadline& deadline) {
  SharedMirror::Hold hold = std::move(hold_);
  require_one_folder(info);
  has_many_ranks_ = is_above_one(info, "tp_size") || is_above_one(info, "pp_size");
  // Of the schedulers, since each of several HTTP workers has a label of its own.
  for (const Json& replica : info["internal_states"]) {
    const std::string label = text_in(replica, "weight_version");
    if (label == label_) continue;
    label_ = label;
    status_.holds.clear();
    status_.has_follower_pause = label == kPausedLabel;
    status_.is_torn = label == kPausedLabel;
    checksums_.clear();
  }
  if (request.has_follower_pause) status_.has_follower_pause = request.has_follower_pause;
  if (request.has_follower_pause == false && label_ == kPausedLabel)
    set_sglang_label(admin_, label_for(kUnverifiedLabel), deadline);

  status_.prepared = request.wanted ? request.wanted->digest.value_or("") : "";
  if (request.wanted) {
    if (hold && hold->digest != status_.prepared) hold.reset();
    if (!hold) hold = mirror_.hold(request.wanted->version.value_or(0), status_.prepared, deadline);
    if (checked_schema_ != hold->schema) require_same_tensors(info);
    checked_schema_ = hold->schema;
    hold_ = std::move(hold);
  }
  RankStatus status = status_;
  status_.warning.clear();
  return status;
}

// Only the first rank answers for a load. The checksums wait for all, and show one that failed.
void SglangReload::load(const Deadline& deadline) {
  const SharedMirror::Hold hold = std::move(hold_);
  if (!hold) fail<StoreError>("the mirror is no longer held for it.");
  if (checksums_.empty()) checksums_ = checksums(deadline);
  status_.holds.clear();
  status_.is_torn = true;
  set_sglang_label(admin_, label_for(kUnverifiedLabel), deadline);
  // Its own load format may be one that reads no folder.
  const Json body = {
      {"model_path", mirror_.folder()}, {"load_format", "auto"}, {"flush_cache", false}};
  admin_.send("update_weights_from_disk", body, deadline);
  std::vector<Json> after = checksums(deadline);
  std::size_t unchanged = 0;
  for (std::size_t rank = 0; rank < std::min(after.size(), checksums_.size()); ++rank)
    unchanged += after[rank] == checksums_[rank] ? 1 : 0;
  if (unchanged > 0 && unchanged < after.size()) {
    fail<StoreError>("{} of its {} ranks have the weights that they had before. See its log. {}",
                     unchanged, after.size(), kUsePlugin);
  }
  checksums_ = std::move(after);
  status_.holds = hold->digest;
  status_.is_torn = false;
  ++status_.commits;
}

std::string SglangReload::label_for(const std::string& text) {
  return label_ =
             text == kUnverifiedLabel && status_.has_follower_pause == true ? kPausedLabel : text;
}

// SGLang takes a folder that lacks some tensors, and keeps those as they were.
void SglangReload::require_same_tensors(const Json& info) {
  std::vector<ShardInfo> served;
  try {
    served = open_checkpoint(started_from(info))->shards();
  } catch (const Error&) {
    return warn(fmt::format(
        "its checkpoint {} cannot be read here, so nothing shows whether the stream has all of its "
        "tensors. {}",
        quote(text_in(info, "model_path")), kUsePlugin));
  }
  const std::unique_ptr<Checkpoint> mirror = open_folder(mirror_.folder());
  std::vector<TensorSpec> tensors;
  for (const ShardInfo& one : mirror->shards()) tensors.push_back({one.name, one.dtype, one.shape});
  const Schema schema(std::move(tensors));
  const auto is_outermost = [](int depth, Json::parse_event_t, Json&) { return depth <= 1; };
  const Json config =
      Json::parse(std::ifstream(started_from(info) / "config.json"), is_outermost, false);
  const bool is_tied =
      config.contains("tie_word_embeddings") && config["tie_word_embeddings"] == true;
  std::vector<std::string> missing;
  for (const ShardInfo& tensor : with_names_of(schema, std::move(served))) {
    const bool is_spare = tensor.name.ends_with(".inv_freq") || is_training_only(tensor.name) ||
                          (is_tied && tensor.name.ends_with("lm_head.weight"));
    if (!is_spare && !schema.find(tensor.name)) missing.push_back(tensor.name);
  }
  if (missing.empty()) return;
  fail<MismatchError>(
      "the stream lacks {} of the server's checkpoint, which would stay as they are. Publish the "
      "whole model, with that checkpoint as its base.",
      quote_some(missing));
}

std::vector<Json> SglangReload::checksums(const Deadline& deadline) {
  std::vector<Json> sums;
  if (!has_many_ranks_) return sums;
  Json answer = admin_.post("weights_checker", {{"action", "checksum"}}, deadline);
  for (Json& rank : answer["ranks"])
    sums.push_back(rank.is_object() ? rank["per_gpu_checksum"] : rank);
  return sums;
}

}  // namespace sparsesync
