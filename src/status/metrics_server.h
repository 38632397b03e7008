#pragma once

#include "relay/server.h"
#include "status/health.h"

namespace sparsesync {

// Serves /metrics and /status for a follower, on threads of its own for as long as it lives. It
// reads the stream by itself, so it tells the truth about a follower that is stuck.
class MetricsServer final : private ObjectSource {
 public:
  using Workers = HealthCheck::Workers;  // Any thread may call it.

  MetricsServer(const ServerOptions& options, std::shared_ptr<Store> store,
                std::optional<Seconds> max_age, Workers workers);

  [[nodiscard]] std::string url() const { return server_.url(); }

 private:
  Lookup open(const std::string& /*key*/, const Deadline& /*deadline*/) override { return {}; }
  void wait_for(const std::string& /*key*/, Seconds /*longest*/,
                const Deadline& /*deadline*/) override {}
  std::vector<Metric> metrics() override;
  std::vector<WorkerState> workers() override { return workers_(); }

  Workers workers_;
  std::mutex check_mutex_;
  HealthCheck check_;
  Server server_;
  std::jthread thread_;
};

}  // namespace sparsesync
