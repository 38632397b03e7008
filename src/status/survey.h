#pragma once

#include "follow/servers.h"

namespace sparsesync {

// Asks the servers that an operator has named how they are, side by side, and changes nothing on
// them. Each is an engine, a relay, or the metrics' address of a follower, which tells of all its
// workers. One thread at a time may call.
class Survey {
 public:
  Survey(const std::vector<std::string>& urls, const std::string& engine);

  // A server that fails, or takes longer than `patience`, is one that does not answer.
  std::vector<WorkerState> ask(Seconds patience);

 private:
  struct Asked {
    std::shared_ptr<EngineServer> as_engine;
    std::unique_ptr<ServerApi> without_token;
    std::unique_ptr<ServerApi> with_token;
  };

  static std::vector<WorkerState> ask(const Asked& server, const Deadline& deadline);

  std::vector<Asked> servers_;
};

}  // namespace sparsesync
