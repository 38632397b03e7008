#pragma once

#include <optional>
#include <string>

#include "http/socket.h"

namespace sparsesync {

// The parts of a request that the server looks at.
struct Query {
  int fault = 0;  // The status that refuses a request which is malformed or too large.
  std::string method;
  std::string path;
  std::string authorization;
  std::string range;
  std::string if_range;
  std::string wait;
  bool keeps_alive = false;
};

// Reads one connection's requests. It takes no body.
class RequestReader {
 public:
  explicit RequestReader(const Socket& socket) : socket_(socket) {}

  // Absent if the client has gone, or is too slow.
  std::optional<Query> next();

 private:
  const Socket& socket_;
  std::string unread_;
};

}  // namespace sparsesync
