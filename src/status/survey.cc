#include "status/survey.h"

#include "base/secrets.h"
#include "http/url.h"

namespace sparsesync {
namespace {

constexpr std::size_t kAskedAtOnce = 128;
constexpr const char* kUpgrade = "Upgrade sparsesync there.";

bool is_our_server(ServerApi& api, const Deadline& deadline) {
  try {
    return api.send("healthz", std::nullopt, deadline) == "ok\n";
  } catch (const ServerRefusal&) {
    return false;
  }
}

WorkerState ask_engine(EngineServer& server, const Deadline& deadline) {
  std::vector<RankStatus> ranks;
  for (const std::string& answer : server.ask_ranks(to_text({.only_looks = true}), deadline))
    ranks.push_back(parse_rank_status(answer));
  WorkerState state = state_of(ranks);
  state.is_paused = server.is_paused(deadline);
  return state;
}

}  // namespace

Survey::Survey(const std::vector<std::string>& urls, const std::string& engine) {
  const ServerKey key{find_token(std::nullopt), "Put its token in SPARSESYNC_TOKEN."};
  for (const std::string& url : urls) {
    servers_.push_back({open_for_looking(url, engine),
                        std::make_unique<ServerApi>(url, ServerKey(), ""),
                        std::make_unique<ServerApi>(url, key, kUpgrade)});
  }
}

std::vector<WorkerState> Survey::ask(Seconds patience) {
  std::vector<std::vector<WorkerState>> answers(servers_.size());
  ThreadPool pool(static_cast<int>(std::clamp<std::size_t>(servers_.size(), 1, kAskedAtOnce)));
  pool.run(servers_.size(), [&](std::size_t server) {
    try {
      answers[server] = ask(servers_[server], Deadline({.timeout = patience}));
    } catch (const Error& error) {
      answers[server].emplace_back(WorkerState{.is_answering = false}).note_error(error.what());
    }
  });
  std::vector<WorkerState> all;
  for (std::size_t server = 0; server < servers_.size(); ++server) {
    for (WorkerState& state : answers[server]) {
      // A mirror's folder is likely to have the same name on every host.
      if (scheme_of(state.name).empty()) state.name = servers_[server].as_engine->name();
      state.name = hide_secrets(state.name);
      all.push_back(std::move(state));
    }
  }
  return all;
}

// The stream's token goes only to a server of ours.
std::vector<WorkerState> Survey::ask(const Asked& server, const Deadline& deadline) {
  if (!is_our_server(*server.without_token, deadline))
    return {ask_engine(*server.as_engine, deadline)};
  try {
    return server.with_token->get("status", deadline).at("workers");
  } catch (const Json::exception&) {
    fail<UnsupportedError>("its /status gives an unknown answer. {}", kUpgrade);
  }
}

}  // namespace sparsesync
