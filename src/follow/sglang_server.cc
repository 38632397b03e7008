#include "base/fail.h"
#include "follow/engine_server.h"
#include "follow/server_api.h"

namespace sparsesync {
namespace {

class SglangServer final : public EngineServer {
 public:
  SglangServer(const std::string& url, std::string key, InFlight in_flight, const fs::path& mirror)
      : api_(url, std::move(key), "Is it an SGLang server?"),
        // Its third mode keeps the running requests' cache, which is of the old weights.
        mode_(in_flight == InFlight::kAbort ? "abort" : "retract"),
        mirror_(fs::absolute(mirror)) {
    if (in_flight == InFlight::kWait) {
      fail<std::invalid_argument>("SGLang's pause cannot wait for requests. Keep or abort them");
    }
    if (!is_utf8(mirror_)) fail<std::invalid_argument>("the mirror's path must be UTF-8");
    // Nothing shows whether an earlier follower left it paused after a load that failed.
    set_may_serve(false);
  }

  [[nodiscard]] const std::string& url() const override { return api_.url(); }

  bool still_has(const Manifest& version, const Deadline& deadline) override {
    return api_.get("model_info", deadline)["weight_version"] == std::to_string(version.version);
  }
  void pause(const Deadline& deadline) override {
    api_.post("pause_generation", {{"mode", mode_}}, deadline);
  }
  // Its answer to a failed load does not tell whether any weight was written.
  void load(const Manifest& version, const Deadline& deadline) override {
    set_may_serve(false);
    Json answer = api_.post("update_weights_from_disk",
                            {{"model_path", mirror_},
                             {"weight_version", std::to_string(version.version)},
                             {"flush_cache", true}},
                            deadline);
    if (answer["success"] != true) {
      fail<StoreError>("it could not load {}: {}.", quote(mirror_), answer["message"].dump());
    }
    set_may_serve(true);
  }
  void resume(const Deadline& deadline) override {
    api_.post("continue_generation", Json::object(), deadline);
  }

 private:
  ServerApi api_;
  std::string mode_;
  std::string mirror_;
};

}  // namespace

std::unique_ptr<EngineServer> open_sglang(const std::string& url, std::string key,
                                          InFlight in_flight, const fs::path& mirror) {
  return std::make_unique<SglangServer>(url, std::move(key), in_flight, mirror);
}

}  // namespace sparsesync
