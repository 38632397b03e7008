#pragma once

#include "options.h"
#include "status/metrics_server.h"

namespace sparsesync::cli {

// What the verbs take that keep workers at a version until they are stopped.
struct MonitoringArguments {
  std::optional<std::string> metrics;
  std::optional<double> max_age;
  std::optional<double> verify_every;
};

CLI::Option* add_max_age(CLI::App& verb, std::optional<double>& seconds);
// `follow` is the flag that they need, if the verb has one.
void add_monitoring(CLI::App& verb, MonitoringArguments& arguments, CLI::Option* follow = nullptr);
// Null without --metrics.
std::unique_ptr<MetricsServer> serve_metrics(const MonitoringArguments& arguments,
                                             std::shared_ptr<Store> store,
                                             MetricsServer::Workers workers, Console& console);

}  // namespace sparsesync::cli
