#include "follow/servers.h"

#include "base/fail.h"
#include "base/secrets.h"
#include "http/url.h"

namespace sparsesync {
namespace {

std::string key_in(const char* variable) {
  const char* given = ::secure_getenv(variable);
  return checked_token(given != nullptr ? given : "", variable);
}

ServerKey user_key() {
  return {key_in("SPARSESYNC_SERVER_KEY"), "Put its API key in SPARSESYNC_SERVER_KEY."};
}

ServerKey admin_key() {
  const std::string key = key_in("SPARSESYNC_ADMIN_KEY");
  return {key.empty() ? user_key().token : key,
          "Start SGLang with --admin-api-key, and put that key in SPARSESYNC_ADMIN_KEY."};
}

SglangOptions sglang_options(const std::shared_ptr<Store>& store, const EngineOptions& options) {
  if (options.in_flight == "wait")
    fail<std::invalid_argument>("SGLang's pause cannot wait for requests. Keep or abort them");
  SglangOptions sglang{user_key(), admin_key(), options.in_flight == "abort", Json::object()};
  // The servers have another working folder.
  const auto add = [&](const char* option, const std::string& place) {
    const std::string whole = scheme_of(place).empty() ? fs::absolute(place).string() : place;
    if (is_utf8(whole)) sglang.stream[option] = whole;
  };
  add("store", store->name());
  if (options.mirroring.base) add("base", *options.mirroring.base);
  if (options.mirror)
    sglang.mirror = std::make_shared<SharedMirror>(store, *options.mirror, options.mirroring);
  return sglang;
}

}  // namespace

std::shared_ptr<EngineServer> open_for_looking(const std::string& url, const std::string& engine) {
  return engine == "sglang" ? open_sglang(url, {user_key(), admin_key(), true})
                            : open_vllm(url, user_key(), "keep");
}

FleetServers open_servers(const std::shared_ptr<Store>& store, const std::vector<std::string>& urls,
                          const EngineOptions& options) {
  if (options.in_flight != "keep" && options.in_flight != "abort" && options.in_flight != "wait") {
    fail<std::invalid_argument>("in_flight must be keep, abort or wait, not {}",
                                quote(options.in_flight));
  }
  FleetServers fleet{.take_adapters = urls.empty()};
  if (options.engine == "sglang") {
    const SglangOptions sglang = sglang_options(store, options);
    fleet.mirror = sglang.mirror;
    for (const std::string& url : urls) fleet.servers.push_back(open_sglang(url, sglang));
    return fleet;
  }
  if (options.engine != "vllm")
    fail<std::invalid_argument>("engine must be vllm or sglang, not {}", quote(options.engine));
  if (options.mirror || options.mirroring.base) {
    fail<std::invalid_argument>(
        "vLLM reads the store itself, and takes no mirror or base. For SGLang, add --engine "
        "sglang");
  }
  for (const std::string& url : urls)
    fleet.servers.push_back(open_vllm(url, user_key(), options.in_flight));
  return fleet;
}

}  // namespace sparsesync
