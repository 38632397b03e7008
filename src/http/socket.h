#pragma once

#include <sys/socket.h>

#include <optional>
#include <span>
#include <string>

#include "sparsesync/bytes.h"
#include "sparsesync/runtime.h"

namespace sparsesync {

class ListenAddress {
 public:
  // HOST:PORT, with an IPv6 host in brackets. Throws std::invalid_argument.
  explicit ListenAddress(const std::string& text);

  [[nodiscard]] bool is_loopback() const;
  [[nodiscard]] std::string text() const;

 private:
  friend class Socket;

  sockaddr_storage address_{};
  socklen_t length_ = 0;
};

// A TCP socket on which every wait is bounded.
class Socket {
 public:
  // Where the port is zero, `address` gets the one that the system chose.
  static Socket listen(ListenAddress& address);

  Socket(Socket&& other) noexcept;
  Socket& operator=(Socket&&) = delete;
  ~Socket();

  [[nodiscard]] std::optional<Socket> accept(Seconds longest) const;
  // Zero at the end of the stream, on an error, and after `longest`.
  [[nodiscard]] std::size_t receive(std::span<char> out, Seconds longest) const;
  // False if the peer has gone, or takes nothing for `longest`.
  [[nodiscard]] bool send(Bytes bytes, Seconds longest) const;

  [[nodiscard]] bool has_hung_up() const;

  // Any thread may call these, to wake one that waits.
  void stop_receiving() const;
  void stop_sending() const;

 private:
  explicit Socket(int descriptor) : descriptor_(descriptor) {}
  [[nodiscard]] bool await(short events, Seconds longest) const;

  int descriptor_;
};

}  // namespace sparsesync
