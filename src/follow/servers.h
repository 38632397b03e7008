#pragma once

#include "follow/fleet.h"
#include "follow/server_api.h"

// The engines that the follower knows.
namespace sparsesync {

struct EngineOptions {
  std::string engine = "vllm";     // Or sglang.
  std::string in_flight = "keep";  // Or abort, or wait.
  std::optional<fs::path> mirror;  // For SGLang without its plug-in.
  MirrorSyncOptions mirroring;
};

FleetServers open_servers(const std::shared_ptr<Store>& store, const std::vector<std::string>& urls,
                          const EngineOptions& options);

// For requests that only look, which need the plug-in.
std::shared_ptr<EngineServer> open_for_looking(const std::string& url, const std::string& engine);

// It needs the plug-in in sparsesync/vllm.
std::shared_ptr<EngineServer> open_vllm(const std::string& url, ServerKey key,
                                        std::string in_flight);

struct SglangOptions {
  ServerKey key;
  ServerKey admin_key;
  bool aborts = false;
  Json stream;  // The options by which the plug-in finds the stream, or null.
  std::shared_ptr<SharedMirror> mirror;  // May be null.
};

// It uses the plug-in in sparsesync/sglang, or else reloads the mirror.
std::shared_ptr<EngineServer> open_sglang(const std::string& url, SglangOptions options);

}  // namespace sparsesync
