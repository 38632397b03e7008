#include <algorithm>

#include "base/fail.h"
#include "follow/servers.h"

namespace sparsesync {
namespace {

constexpr Seconds kTimeToFreeCache{5};

class VllmServer final : public EngineServer {
 public:
  VllmServer(const std::string& url, ServerKey key, std::string in_flight)
      : api_(url, std::move(key),
             "Start vLLM with VLLM_SERVER_DEV_MODE=1, or name another --engine."),
        mode_(std::move(in_flight)) {}

  [[nodiscard]] std::string name() const override { return api_.url(); }

  std::vector<std::string> ask_ranks(const std::string& request,
                                     const Deadline& deadline) override {
    // After a failure, another server may have taken its place.
    const bool is_known = std::exchange(is_known_, false);
    if (!is_known) {
      const Json release = api_.get("version", deadline)["version"];
      require_release("vLLM", release, {0, 24, 0});
      is_early_ = is_older(release, {0, 27, 0});
    }
    const Json results = call_ranks(request, deadline);
    std::vector<std::string> answers;
    is_updating_ = has_replicas_ = false;
    for (const Json& result : results) {
      const RankStatus rank = parse_rank_status(answers.emplace_back(result.dump()));
      is_updating_ |= rank.is_updating;
      has_replicas_ |= rank.has_replicas;
    }
    if (!answers.empty() && !has_replicas_ && !results[0].contains("replica"))
      require_no_replicas(answers.size(), deadline);
    is_known_ = true;
    return answers;
  }

  bool is_paused(const Deadline& deadline) override {
    return api_.get("is_paused", deadline)["is_paused"] == true;
  }

  // clear_cache frees what the running requests hold, which a reset of the caches needs.
  void pause(const Deadline& deadline) override {
    post(fmt::format("pause?mode={}&clear_cache=true", mode_), deadline);
  }

  // The ranks keep their errors for the status: one that raises leaves vLLM's other ranks' answers
  // unread, and every later call then gets the answer to the one before.
  void commit(const std::string& request, const Deadline& deadline) override {
    if (is_early_) return EngineServer::commit(request, deadline);
    const Json asked = Json::parse(request);
    const Json info = {
        {"version", asked["version"]}, {"digest", asked["digest"]}, {"raises", has_replicas_}};
    // While an update is open, vLLM may have lent out the memory of its KV cache.
    if (is_updating_) post("finish_weight_update", deadline);
    post("start_weight_update", deadline);
    try {
      api_.send("update_weights", Json{{"update_info", info}}, deadline);
    } catch (const StoreError&) {
      ask_ranks("{}", deadline);
      if (is_updating_) post("finish_weight_update", deadline);
      throw;
    }
    post("finish_weight_update", deadline);
  }

  void clear_caches(const Deadline& deadline) override {
    post("reset_encoder_cache", deadline);
    // It refuses for as long as a transfer holds blocks of the cache.
    const char* reset = "reset_prefix_cache?reset_running_requests=true&reset_external=true";
    if (is_early_) return post(reset, deadline);
    const Seconds end = deadline.runtime().now() + kTimeToFreeCache;
    while (api_.post(reset, Json::object(), deadline)["success"] != true) {
      if (deadline.runtime().now() > end) fail<StoreError>("it could not clear its prefix cache.");
      deadline.sleep(Seconds(0.05), "waiting for it to clear its prefix cache");
    }
  }

  void label(const std::string& text, const Deadline& deadline) override {
    if (!is_early_) api_.send("update_weight_version", Json{{"new_version", text}}, deadline);
  }

  void resume(const Deadline& deadline) override { post("resume", deadline); }

 private:
  void post(const std::string& route, const Deadline& deadline) {
    api_.send(route, Json::object(), deadline);
  }

  Json call_ranks(const std::string& request, const Deadline& deadline) {
    try {
      return api_.post("collective_rpc", {{"method", "sparsesync"}, {"args", {request}}},
                       deadline)["results"];
    } catch (const ServerRefusal& refusal) {
      if (refusal.status != 500) throw;
      fail<StoreError>(R"({} Was it given --weight-transfer-config '{{"backend": "sparsesync"}}'?)",
                       refusal.what());
    }
  }

  // Unless the plug-in gathers the answers, vLLM returns only those of its first replica. The
  // replicas of a model without experts do not know of each other.
  void require_no_replicas(std::size_t answered, const Deadline& deadline) {
    const Json size = api_.get("get_world_size?include_dp=true", deadline)["world_size"];
    if (size == answered) return;
    fail<UnsupportedError>(
        "it has {} ranks in all its replicas, and only {} answer. Install this release of "
        "sparsesync there too, and let vLLM load it in its front end.",
        size.dump(), answered);
  }

  ServerApi api_;
  std::string mode_;
  bool is_known_ = false;
  // It has no label, its update routes reload every layer, and it refuses a reset with an error.
  bool is_early_ = false;
  // As of the last answers.
  bool is_updating_ = false;
  bool has_replicas_ = false;
};

}  // namespace

std::shared_ptr<EngineServer> open_vllm(const std::string& url, ServerKey key,
                                        std::string in_flight) {
  return std::make_shared<VllmServer>(url, std::move(key), std::move(in_flight));
}

}  // namespace sparsesync
