#include "relay/server.h"

#include <algorithm>
#include <array>

#include "base/bounds.h"
#include "base/fail.h"
#include "base/scope_exit.h"
#include "base/threads.h"
#include "http/reply_head.h"

namespace sparsesync {
namespace {

using Clock = std::chrono::steady_clock;

constexpr Seconds kAcceptInterval{0.05};
constexpr Seconds kLongestStall{60};
constexpr Seconds kFarewell{0.2};
constexpr Seconds kDrainingTime{5};
constexpr std::uint64_t kPieceBytes = 128 * limits::kKiB;
constexpr Clock::time_point kBusy = Clock::time_point::max();

// Closing over unread bytes would reset the connection, and the client could lose the last reply.
void say_farewell(const Socket& socket) {
  socket.stop_sending();
  std::array<char, 4096> ignored{};
  const Clock::time_point start = Clock::now();
  while (Clock::now() - start < kFarewell && socket.receive(ignored, kFarewell) > 0) {
  }
}

}  // namespace

struct Server::Connection {
  explicit Connection(Socket accepted) : socket(std::move(accepted)) {}

  Socket socket;
  std::atomic<Clock::time_point> idle_since = Clock::now();
  std::atomic<bool> has_finished = false;
  bool is_evicted = false;
  std::jthread thread;
};

Server::Server(const ServerOptions& options) : options_(options), address_(options.listen) {
  if (!address_.is_loopback() && options.token.empty()) {
    fail<std::invalid_argument>(
        "other hosts can reach {}, so it needs a token. Set SPARSESYNC_TOKEN", address_.text());
  }
  listener_.emplace(Socket::listen(address_));
}

Server::~Server() = default;

void Server::run(ObjectSource& objects, const Deadline& deadline) {
  const Endpoints endpoints(objects, options_.token, [this] { return metrics(); });
  try {
    while (true) {
      deadline.check("serving");
      std::optional<Socket> socket = listener_->accept(kAcceptInterval);
      forget_finished();
      try {
        if (socket) admit(std::move(*socket), endpoints);
      } catch (const std::bad_alloc&) {
        continue;  // That client tries again.
      }
    }
  } catch (...) {
    drain();
    throw;
  }
}

void Server::admit(Socket socket, const Endpoints& endpoints) {
  const bool has_room = make_room();
  Connection& connection = connections_.emplace_back(std::move(socket));
  try {
    if (has_room) {
      connection.thread = start_thread([&] { serve(connection, endpoints); });
      return;
    }
  } catch (const StoreError&) {
    // Out of threads, which is being full too.
  }
  const ScopeExit closes([&] { connections_.pop_back(); });
  Reply reply = plain_reply(503, "The server has too many connections.");
  reply.headers.emplace_back("Retry-After: 1");
  send(connection.socket, reply, true, false);
  connection.socket.stop_sending();
}

// The connection that has waited longest for a request gives way, so silent ones keep nobody out.
bool Server::make_room() {
  std::size_t count = 0;
  Connection* idlest = nullptr;
  for (Connection& connection : connections_) {
    if (connection.is_evicted) continue;
    ++count;
    if (connection.idle_since.load() < (idlest ? idlest->idle_since.load() : kBusy)) {
      idlest = &connection;
    }
  }
  if (count < options_.most_connections) return true;
  if (idlest == nullptr) return false;
  idlest->is_evicted = true;
  idlest->socket.stop_receiving();
  idlest->socket.stop_sending();
  return true;
}

void Server::serve(Connection& connection, const Endpoints& endpoints) {
  ++open_connections_;
  try {
    // A long poll whose client has left must not hold its connection to the end.
    const auto stop_if_left = [&](double /*share*/) {
      if (connection.socket.has_hung_up()) throw TimeoutError("the client has left");
    };
    const Deadline deadline({.stop = stop_.get_token(), .on_progress = stop_if_left});
    RequestReader reader(connection.socket);
    while (const std::optional<Query> query = reader.next()) {
      const Clock::time_point idle_since = connection.idle_since.exchange(kBusy);
      const Reply reply = endpoints.answer(*query, deadline);
      // Without the token, a client is as good as silent, however slowly it reads.
      const bool is_trusted = reply.status != 401 && query->path != "/healthz";
      if (!is_trusted) connection.idle_since = idle_since;
      const bool goes_on = query->keeps_alive && query->fault == 0 && !stop_.stop_requested();
      if (!send(connection.socket, reply, query->method != "HEAD", goes_on) || !goes_on) break;
      if (is_trusted) connection.idle_since = Clock::now();
    }
  } catch (const std::exception&) {
    // An object could not be read in mid-reply. The client sees a short body, and asks again.
  }
  connection.idle_since = Clock::time_point();
  say_farewell(connection.socket);
  --open_connections_;
  connection.has_finished = true;
}

bool Server::send(const Socket& socket, const Reply& reply, bool has_body, bool keeps_alive) {
  {
    const std::lock_guard lock(mutex_);
    ++replies_[reply.status];
  }
  std::string head = reply_head(reply.status, reply.headers, reply.range.length, keeps_alive);
  const std::uint64_t length = has_body ? reply.range.length : 0;
  for (std::uint64_t done = 0; done < length || !head.empty(); head.clear()) {
    const std::uint64_t count = std::min(kPieceBytes, length - done);
    Buffer piece = reply.content.read(reply.range.offset + done, count);
    piece.insert(piece.begin(), head.begin(), head.end());
    if (!socket.send(piece, kLongestStall)) return false;
    if (reply.is_object) sent_bytes_ += count;
    done += count;
  }
  return true;
}

void Server::forget_finished() {
  connections_.remove_if(
      [](const Connection& connection) { return connection.has_finished.load(); });
}

void Server::drain() {
  listener_.reset();
  stop_.request_stop();
  for (const Connection& connection : connections_) connection.socket.stop_receiving();
  const Clock::time_point start = Clock::now();
  while (!connections_.empty() && Clock::now() - start < kDrainingTime) {
    std::this_thread::sleep_for(kAcceptInterval);
    forget_finished();
  }
  for (const Connection& connection : connections_) connection.socket.stop_sending();
  connections_.clear();
}

std::vector<Metric> Server::metrics() {
  std::vector<Metric> all = {
      {"sparsesync_connections", "Connections that are open.", open_connections_},
      {"sparsesync_sent_bytes_total", "Bytes of objects that were sent.", sent_bytes_}};
  const std::lock_guard lock(mutex_);
  for (const auto& [status, count] : replies_) {
    all.push_back({fmt::format("sparsesync_requests_total{{code=\"{}\"}}", status),
                   "Requests that were answered.", count});
  }
  return all;
}

}  // namespace sparsesync
