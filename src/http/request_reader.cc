#include "http/request_reader.h"

#include <array>
#include <boost/beast/http/empty_body.hpp>
#include <boost/beast/http/parser.hpp>

#include "http/protocol.h"

namespace sparsesync {
namespace {

namespace http = boost::beast::http;
using Clock = std::chrono::steady_clock;
using Parser = http::request_parser<http::empty_body>;

constexpr std::size_t kLongestHead = 16384;
constexpr Seconds kLongestIdle{60};
constexpr Seconds kLongestRequest{10};

Query query_of(const Parser& parser) {
  const http::request<http::empty_body>& request = parser.get();
  const auto text = [](boost::beast::string_view view) {
    return std::string(view.data(), view.size());
  };
  const std::string target = text(request.target());
  return {.fault = parser.is_done() ? 0 : 413,
          .method = text(request.method_string()),
          .path = target.substr(0, target.find('?')),
          .authorization = text(request[http::field::authorization]),
          .range = text(request[http::field::range]),
          .if_range = text(request[http::field::if_range]),
          .wait = text(request[http_protocol::kWaitHeader]),
          .keeps_alive = request.keep_alive()};
}

}  // namespace

std::optional<Query> RequestReader::next() {
  std::optional<Clock::time_point> started;
  std::size_t head_end = 0;
  // The parser gets a whole head or none, so its own limit need not be relied on.
  while ((head_end = unread_.find("\r\n\r\n")) == std::string::npos) {
    if (unread_.size() >= kLongestHead) return Query{.fault = 431};
    if (unread_.starts_with('\x16')) return Query{.fault = 400};  // A TLS greeting.
    if (!unread_.empty() && !started) started = Clock::now();
    const Seconds left =
        started ? kLongestRequest - Seconds(Clock::now() - *started) : kLongestIdle;
    std::array<char, 4096> piece{};
    const std::size_t room = std::min(piece.size(), kLongestHead - unread_.size());
    const std::size_t received =
        left > Seconds(0) ? socket_.receive({piece.data(), room}, left) : 0;
    if (received == 0) return std::nullopt;
    unread_.append(piece.data(), received);
  }
  Parser parser;
  parser.header_limit(kLongestHead);
  boost::beast::error_code error;
  unread_.erase(0, parser.put(boost::asio::buffer(unread_.data(), head_end + 4), error));
  if (error) return Query{.fault = error == http::error::body_limit ? 413 : 400};
  return query_of(parser);
}

}  // namespace sparsesync
