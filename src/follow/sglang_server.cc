#include <algorithm>

#include "base/fail.h"
#include "follow/servers.h"
#include "follow/sglang_reload.h"

namespace sparsesync {
namespace {

constexpr const char* kIsItSglang = "Is it an SGLang server?";
// Before this release, a pause that sets requests aside can lose one, and prevents a flush.
constexpr std::array kRetracts = {0, 5, 23};

class SglangServer final : public EngineServer {
 public:
  SglangServer(const std::string& url, SglangOptions options)
      : options_(std::move(options)),
        user_(url, options_.key, kIsItSglang),
        admin_(url, options_.admin_key, kIsItSglang) {}

  [[nodiscard]] std::string name() const override { return user_.url(); }

  std::vector<std::string> ask_ranks(const std::string& request,
                                     const Deadline& deadline) override {
    // After a failure, another server may have taken its place.
    if (!std::exchange(uses_plugin_, false) && !find_plugin(deadline))
      return {to_text(reload().answer(parse_rank_request(request), info_, deadline))};
    std::vector<std::string> answers = ask_plugin(request, deadline);
    if (can_reload() && gives_up_plugin(answers)) return ask_ranks(request, deadline);
    uses_plugin_ = true;
    return answers;
  }

  bool is_paused(const Deadline& deadline) override {
    if (uses_plugin_) return call_plugin(Json::object(), deadline)["is_paused"] == true;
    try {
      user_.send("ready", std::nullopt, deadline);
    } catch (const ServerRefusal& refusal) {
      if (refusal.status != 503) throw;
      return true;
    }
    return false;
  }

  // Its own mode for aborting looks only once a second whether the requests have ended.
  void pause(const Deadline& deadline) override {
    if (only_aborts_) {
      admin_.send("pause_generation", Json{{"mode", "abort"}}, deadline);
      return;
    }
    retract(deadline);
    if (options_.aborts) admin_.send("abort_request", Json{{"abort_all", true}}, deadline);
  }

  void commit(const std::string& request, const Deadline& deadline) override {
    if (!uses_plugin_) return reload().load(deadline);
    ask_plugin(request, deadline);
  }

  void clear_caches(const Deadline& deadline) override {
    try {
      // After an abort, the last batch may still be running.
      admin_.send(only_aborts_ ? "flush_cache?timeout=30" : "flush_cache", Json::object(),
                  deadline);
    } catch (const ServerRefusal& refusal) {
      // Somebody else has paused it in the mode that keeps the running requests' cache.
      if (refusal.status != 400 || !uses_plugin_ || only_aborts_ || !is_paused(deadline)) throw;
      retract(deadline);
      admin_.send("flush_cache", Json::object(), deadline);
    }
    // That cache is keyed by the tokens alone.
    if (info_["hicache_storage_backend"].is_string())
      admin_.send("hicache/storage-backend/clear", Json::object(), deadline);
  }

  void label(const std::string& text, const Deadline& deadline) override {
    set_sglang_label(admin_, reload_ ? reload_->label_for(text) : text, deadline);
  }

  void resume(const Deadline& deadline) override {
    admin_.send("continue_generation", Json{{"torch_empty_cache", false}}, deadline);
  }

 private:
  void retract(const Deadline& deadline) {
    admin_.send("pause_generation", Json{{"mode", "retract"}}, deadline);
  }

  // Trying the plug-in's route would not do: without it, that waits for all requests to end.
  bool find_plugin(const Deadline& deadline) {
    info_ = user_.get("server_info", deadline);
    require_release("SGLang", info_["version"], {0, 5, 12});
    only_aborts_ = is_older(info_["version"], kRetracts);
    if (only_aborts_ && !options_.aborts) {
      fail<UnsupportedError>(
          "it runs SGLang {}, whose pause cannot keep requests. Abort them (--in-flight abort), or "
          "upgrade to 0.5.23.",
          info_["version"].dump());
    }
    const Json& states = info_["internal_states"];
    if (!states.is_array() || states.empty() || !states[0].is_object())
      fail<StoreError>("/server_info tells of no scheduler. {}", kIsItSglang);
    if (has_given_up_plugin_ || !states[0].contains("sparsesync")) return false;
    reload_.reset();
    return true;
  }

  Json call_plugin(const Json& payload, const Deadline& deadline) {
    const Json body = {{"handler", "sparsesync"}, {"payload", payload}, {"flush_cache", false}};
    const Json message = admin_.post("plugin_weight_update", body, deadline)["message"];
    Json answer = object_or_null(message.is_string() ? message.get<std::string>() : "");
    if (!answer.is_object()) fail<StoreError>("its plug-in answered {}.", quote(message.dump()));
    return answer;
  }

  std::vector<std::string> ask_plugin(const std::string& request, const Deadline& deadline) {
    Json payload = {{"request", request}};
    if (!options_.stream.is_null()) payload["options"] = options_.stream;
    Json answer = call_plugin(payload, deadline);
    std::vector<std::string> answers;
    for (const Json& rank : answer["ranks"]) answers.push_back(rank.dump());
    return answers;
  }

  // A server that has a mirror to reload need not reach the store.
  bool gives_up_plugin(const std::vector<std::string>& answers) {
    std::string error;
    for (const std::string& answer : answers) {
      const RankStatus rank = parse_rank_status(answer);
      if (rank.commits > 0 || rank.is_torn || rank.lacks_memory || rank.has_follower_pause == true)
        return false;
      if (rank.error_kind != ErrorKind::kMismatch && error.empty()) error = rank.error;
    }
    if (error.empty()) return false;
    reload().warn("it reloads the mirror, because its plug-in failed: " + error);
    return has_given_up_plugin_ = true;
  }

  [[nodiscard]] bool can_reload() const { return options_.mirror && !only_aborts_; }

  SglangReload& reload() {
    if (!can_reload()) {
      fail<UnsupportedError>(
          "it runs SGLang {} without the plug-in. Install sparsesync beside it{}.",
          info_["version"].dump(),
          only_aborts_ ? "" : ", or name a mirror for it to reload (--mirror)");
    }
    if (!reload_) reload_ = std::make_unique<SglangReload>(admin_, *options_.mirror);
    return *reload_;
  }

  SglangOptions options_;
  ServerApi user_;
  ServerApi admin_;
  Json info_;
  bool uses_plugin_ = false;
  bool only_aborts_ = false;
  bool has_given_up_plugin_ = false;
  std::unique_ptr<SglangReload> reload_;
};

}  // namespace

std::shared_ptr<EngineServer> open_sglang(const std::string& url, SglangOptions options) {
  return std::make_shared<SglangServer>(url, std::move(options));
}

}  // namespace sparsesync
