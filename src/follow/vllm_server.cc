#include <algorithm>
#include <array>

#include "base/error_kind.h"
#include "base/fail.h"
#include "follow/engine_server.h"
#include "follow/server_api.h"

namespace sparsesync {
namespace {

constexpr Seconds kLongestPoll{0.2};

// The fields are those of Rank.status() in sparsesync/vllm/_rank.py.
struct RankStatus {
  std::string holds;     // A digest, or empty.
  std::string prepared;  // The same.
  std::string error;
  std::string error_kind;
  std::uint64_t commits = 0;
  bool is_torn = false;
  bool is_updating = false;
  bool has_replicas = false;  // Of which vLLM returns no status.
};

RankStatus parse_rank(const Json& rank) {
  try {
    return {rank.at("holds"),       rank.at("prepared"),    rank.at("error"),
            rank.at("error_kind"),  rank.at("commits"),     rank.at("is_torn"),
            rank.at("is_updating"), rank.at("has_replicas")};
  } catch (const Json::exception&) {
    fail<UnsupportedError>("its plug-in gives an unknown answer. Install this release there too.");
  }
}

void throw_any_error(const std::vector<RankStatus>& ranks) {
  for (std::size_t rank = 0; rank < ranks.size(); ++rank) {
    if (ranks[rank].error.empty()) continue;
    const std::string text = fmt::format("on rank {}, {}", rank, printable(ranks[rank].error));
    // Only these end a follower, which tries any other failure again.
    const std::optional<ErrorKind> kind = kind_named(ranks[rank].error_kind);
    const bool is_final = kind == ErrorKind::kMismatch || kind == ErrorKind::kUnsupported;
    std::rethrow_exception(make_error(is_final ? *kind : ErrorKind::kStore, text));
  }
}

class VllmServer final : public EngineServer {
 public:
  VllmServer(const std::string& url, std::string key, InFlight in_flight)
      : api_(url, std::move(key),
             "Start vLLM with VLLM_SERVER_DEV_MODE=1, or name another --engine."),
        mode_(std::array{"keep", "abort", "wait"}.at(static_cast<std::size_t>(in_flight))) {}

  [[nodiscard]] const std::string& url() const override { return api_.url(); }

  bool still_has(const Manifest& version, const Deadline& deadline) override {
    return all_hold(ask(Json::object(), deadline), version);
  }

  void prepare(const Manifest& version, const Deadline& deadline) override {
    const Deadline patience = deadline.for_waiting();
    before_ = ask(wanted(version), patience);
    // An earlier follower may have left it so.
    const auto is_astray = [&](const RankStatus& rank) {
      return rank.is_torn || rank.is_updating || rank.holds != before_[0].holds;
    };
    if (std::ranges::any_of(before_, is_astray)) set_may_serve(false);
    for (Seconds pause{0.005}; !std::ranges::all_of(
             before_, [&](const RankStatus& rank) { return rank.prepared == version.digest; });
         pause = std::min(pause * 1.5, kLongestPoll)) {
      throw_any_error(before_);
      patience.sleep(pause, "waiting for it to prepare the update");
      before_ = ask(wanted(version), patience);
    }
  }

  // Only clear_cache reaches the encoder's cache, and frees what the running requests hold.
  void pause(const Deadline& deadline) override {
    api_.post(fmt::format("pause?mode={}&clear_cache=true", mode_), Json::object(), deadline);
  }

  void load(const Manifest& version, const Deadline& deadline) override {
    end_any_update(before_, deadline);
    api_.post("start_weight_update", Json::object(), deadline);
    commit(version, deadline);
    api_.post("finish_weight_update", {{"weight_version", std::to_string(version.version)}},
              deadline);
    const char* reset = "reset_prefix_cache?reset_running_requests=true&reset_external=true";
    if (api_.post(reset, Json::object(), deadline)["success"] != true) {
      fail<StoreError>("it could not clear its prefix cache.");
    }
    set_may_serve(true);
  }

  void resume(const Deadline& deadline) override { api_.post("resume", Json::object(), deadline); }

 private:
  static Json wanted(const Manifest& version) {
    return {{"version", version.version}, {"digest", version.digest}};
  }
  static bool all_hold(const std::vector<RankStatus>& ranks, const Manifest& version) {
    return std::ranges::all_of(ranks,
                               [&](const auto& rank) { return rank.holds == version.digest; });
  }

  std::vector<RankStatus> ask(const Json& request, const Deadline& deadline) {
    Json answer;
    try {
      answer = api_.post("collective_rpc", {{"method", "sparsesync"}, {"args", {request.dump()}}},
                         deadline);
    } catch (const InternalServerError& error) {
      fail<StoreError>(R"({} Was it given --weight-transfer-config '{{"backend": "sparsesync"}}'?)",
                       error.what());
    }
    std::vector<RankStatus> ranks;
    for (const Json& rank : answer["results"]) ranks.push_back(parse_rank(rank));
    if (ranks.empty()) fail<StoreError>("it answered for no rank. Is it a vLLM server?");
    return ranks;
  }

  // While one is open, vLLM may have lent out the memory of its KV cache.
  void end_any_update(const std::vector<RankStatus>& ranks, const Deadline& deadline) {
    if (std::ranges::any_of(ranks, &RankStatus::is_updating))
      api_.post("finish_weight_update", Json::object(), deadline);
  }

  // The ranks keep their errors for the status: one that raises leaves vLLM's other ranks' answers
  // unread, and every later call then gets the answer to the one before.
  void commit(const Manifest& version, const Deadline& deadline) {
    const bool was_sound = may_serve();
    set_may_serve(false);
    Json info = wanted(version);
    info["raises"] = before_[0].has_replicas;
    std::exception_ptr failure;
    try {
      api_.post("update_weights", {{"update_info", info}}, deadline);
    } catch (const StoreError&) {
      if (before_[0].has_replicas) throw;
      failure = std::current_exception();
    }
    const std::vector<RankStatus> after = ask(Json::object(), deadline);
    if (!failure && all_hold(after, version)) return;
    const auto is_untouched = [](const RankStatus& then, const RankStatus& now) {
      return !now.is_torn && now.commits == then.commits;
    };
    end_any_update(after, deadline);
    set_may_serve(was_sound && std::ranges::equal(before_, after, is_untouched));
    if (failure) std::rethrow_exception(failure);
    throw_any_error(after);
    fail<StoreError>("not every rank took the version. Does another follower drive it?");
  }

  ServerApi api_;
  const char* mode_;
  std::vector<RankStatus> before_;
};

}  // namespace

std::unique_ptr<EngineServer> open_vllm(const std::string& url, std::string key,
                                        InFlight in_flight) {
  return std::make_unique<VllmServer>(url, std::move(key), in_flight);
}

}  // namespace sparsesync
