#pragma once

#include <atomic>
#include <list>
#include <map>
#include <mutex>

#include "relay/endpoints.h"

namespace sparsesync {

struct ServerOptions {
  std::string listen = "127.0.0.1:7330";
  std::string token;  // Needed for any address but loopback.
  std::size_t most_connections = 2048;
};

// A read-only HTTP server. Each connection has its own thread, so none can hold up another.
class Server {
 public:
  // It listens from here on.
  explicit Server(const ServerOptions& options);
  ~Server();

  [[nodiscard]] std::string url() const { return "http://" + address_.text(); }

  // Ends by throwing what the deadline throws, once the replies under way have had time to finish.
  [[noreturn]] void run(ObjectSource& objects, const Deadline& deadline);

 private:
  struct Connection;

  void admit(Socket socket, const Endpoints& endpoints);
  bool make_room();
  void serve(Connection& connection, const Endpoints& endpoints);
  bool send(const Socket& socket, const Reply& reply, bool has_body, bool keeps_alive);
  void forget_finished();
  void drain();
  std::vector<Metric> metrics();

  ServerOptions options_;
  ListenAddress address_;
  std::optional<Socket> listener_;
  std::stop_source stop_;
  std::atomic<std::uint64_t> open_connections_ = 0;
  std::atomic<std::uint64_t> sent_bytes_ = 0;
  std::mutex mutex_;
  std::map<int, std::uint64_t> replies_;  // By status.
  std::list<Connection> connections_;     // Only run() changes the list.
};

}  // namespace sparsesync
