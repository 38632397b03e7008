#include "monitoring.h"

#include "base/secrets.h"

namespace sparsesync::cli {

CLI::Option* add_max_age(CLI::App& verb, std::optional<double>& seconds) {
  return add_seconds(verb, "--max-age", seconds,
                     "The trainer is late after so long without a version, and so is a worker that "
                     "lacks an older one (default: five usual steps)");
}

void add_monitoring(CLI::App& verb, MonitoringArguments& arguments, CLI::Option* follow) {
  CLI::Option* metrics =
      verb.add_option("--metrics", arguments.metrics,
                      "Serve Prometheus's metrics here, and answer 'status'. Any but a loopback "
                      "address needs SPARSESYNC_TOKEN")
          ->type_name("HOST:PORT");
  add_max_age(verb, arguments.max_age)->needs(metrics);
  CLI::Option* verify =
      add_seconds(verb, "--verify-every", arguments.verify_every,
                  "Verify idle weights this often, or never with 0 (default: every 5 s, or more "
                  "rarely if that would take over 5% of the time)");
  if (follow == nullptr) return;
  metrics->needs(follow);
  verify->needs(follow);
}

std::unique_ptr<MetricsServer> serve_metrics(const MonitoringArguments& arguments,
                                             std::shared_ptr<Store> store,
                                             MetricsServer::Workers workers, Console& console) {
  constexpr std::size_t kMostConnections = 32;
  if (!arguments.metrics) return nullptr;
  auto server = std::make_unique<MetricsServer>(
      ServerOptions{*arguments.metrics, find_token(std::nullopt), kMostConnections},
      std::move(store), std::optional<Seconds>(arguments.max_age), std::move(workers));
  console.print({{"metrics", server->url()}}, fmt::format("metrics at {}/metrics", server->url()));
  return server;
}

}  // namespace sparsesync::cli
