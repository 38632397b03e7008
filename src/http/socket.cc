#include "http/socket.h"

#include <arpa/inet.h>
#include <netdb.h>
#include <netinet/tcp.h>
#include <poll.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cmath>
#include <cstring>
#include <system_error>

#include "base/fail.h"
#include "base/number.h"

namespace sparsesync {
namespace {

void switch_on(int descriptor, int level, int option) {
  const int on = 1;
  ::setsockopt(descriptor, level, option, &on, sizeof(on));
}

bool may_try_again(ssize_t result) {
  return result < 0 && (errno == EAGAIN || errno == EINTR);
}

}  // namespace

ListenAddress::ListenAddress(const std::string& text) {
  const std::size_t colon = text.rfind(':');
  std::string host = text.substr(0, colon);
  const std::string port = colon == std::string::npos ? "" : text.substr(colon + 1);
  const bool has_brackets = host.starts_with('[') && host.ends_with(']');
  if (has_brackets) host = host.substr(1, host.size() - 2);
  if (host.empty() || (!has_brackets && host.find_first_of(":/") != std::string::npos) ||
      parse_number(port).value_or(UINT64_MAX) > UINT16_MAX) {
    fail<std::invalid_argument>("{} is not HOST:PORT, such as 127.0.0.1:7330 or [::]:7330",
                                quote(text));
  }
  addrinfo wanted{.ai_flags = AI_NUMERICSERV, .ai_socktype = SOCK_STREAM};
  addrinfo* found = nullptr;
  if (const int error = ::getaddrinfo(host.c_str(), port.c_str(), &wanted, &found); error != 0) {
    fail<std::invalid_argument>("cannot find the host {}: {}", quote(host), ::gai_strerror(error));
  }
  length_ = found->ai_addrlen;
  std::memcpy(&address_, found->ai_addr, length_);
  ::freeaddrinfo(found);
}

bool ListenAddress::is_loopback() const {
  const std::string shown = text();
  return shown.starts_with("127.") || shown.starts_with("[::1]") ||
         shown.starts_with("[::ffff:127.");
}

std::string ListenAddress::text() const {
  std::array<char, NI_MAXHOST> host{};
  std::array<char, NI_MAXSERV> port{};
  ::getnameinfo(reinterpret_cast<const sockaddr*>(&address_), length_, host.data(), host.size(),
                port.data(), port.size(), NI_NUMERICHOST | NI_NUMERICSERV);
  if (address_.ss_family == AF_INET6) return fmt::format("[{}]:{}", host.data(), port.data());
  return fmt::format("{}:{}", host.data(), port.data());
}

Socket Socket::listen(ListenAddress& address) {
  Socket socket(
      ::socket(address.address_.ss_family, SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0));
  auto* where = reinterpret_cast<sockaddr*>(&address.address_);
  // A server that was killed can then start again at once.
  if (socket.descriptor_ >= 0) switch_on(socket.descriptor_, SOL_SOCKET, SO_REUSEADDR);
  if (socket.descriptor_ < 0 || ::bind(socket.descriptor_, where, address.length_) != 0 ||
      ::listen(socket.descriptor_, SOMAXCONN) != 0 ||
      ::getsockname(socket.descriptor_, where, &address.length_) != 0) {
    const std::string why = std::generic_category().message(errno);
    fail<StoreError>("cannot listen on {}: {}. Choose another address.", address.text(), why);
  }
  return socket;
}

Socket::Socket(Socket&& other) noexcept : descriptor_(std::exchange(other.descriptor_, -1)) {}

Socket::~Socket() {
  if (descriptor_ >= 0) ::close(descriptor_);
}

bool Socket::await(short events, Seconds longest) const {
  pollfd wanted{descriptor_, events, 0};
  const auto milliseconds = static_cast<int>(std::ceil(std::max(1000 * longest.count(), 0.0)));
  return ::poll(&wanted, 1, milliseconds) != 0;
}

std::optional<Socket> Socket::accept(Seconds longest) const {
  if (!await(POLLIN, longest)) return std::nullopt;
  const int accepted = ::accept4(descriptor_, nullptr, nullptr, SOCK_NONBLOCK | SOCK_CLOEXEC);
  if (accepted < 0) {
    // Out of descriptors, the connection stays queued and the poll would not wait.
    if (!may_try_again(accepted)) std::this_thread::sleep_for(longest);
    return std::nullopt;
  }
  switch_on(accepted, IPPROTO_TCP, TCP_NODELAY);
  return Socket(accepted);
}

std::size_t Socket::receive(std::span<char> out, Seconds longest) const {
  while (await(POLLIN, longest)) {
    const ssize_t received = ::recv(descriptor_, out.data(), out.size(), 0);
    if (!may_try_again(received)) return static_cast<std::size_t>(std::max<ssize_t>(received, 0));
  }
  return 0;
}

bool Socket::send(Bytes bytes, Seconds longest) const {
  for (bool has_timed_out = false; !bytes.empty();) {
    const ssize_t sent = ::send(descriptor_, bytes.data(), bytes.size(), MSG_NOSIGNAL);
    if (sent >= 0) {
      bytes = bytes.subspan(static_cast<std::size_t>(sent));
      has_timed_out = false;
    } else if (!may_try_again(sent) || has_timed_out) {
      return false;
    } else {
      // The poll waits for a third of the buffer, so on a slow link only the send shows progress.
      has_timed_out = !await(POLLOUT, longest);
    }
  }
  return true;
}

bool Socket::has_hung_up() const {
  return await(POLLRDHUP, Seconds(0));
}

void Socket::stop_receiving() const {
  ::shutdown(descriptor_, SHUT_RD);
}

void Socket::stop_sending() const {
  ::shutdown(descriptor_, SHUT_WR);
}

}  // namespace sparsesync
