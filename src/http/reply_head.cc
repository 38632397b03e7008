#include "http/reply_head.h"

#include <boost/beast/http/empty_body.hpp>
#include <boost/beast/http/write.hpp>
#include <sstream>

namespace sparsesync {

std::string reply_head(int status, const std::vector<std::string>& headers,
                       std::uint64_t body_bytes, bool keeps_alive) {
  namespace http = boost::beast::http;
  http::response<http::empty_body> reply;
  reply.result(static_cast<unsigned>(status));
  reply.content_length(body_bytes);
  reply.set(http::field::connection, keeps_alive ? "keep-alive" : "close");
  for (const std::string& header : headers) {
    const std::size_t colon = header.find(':');
    reply.insert(header.substr(0, colon), header.substr(colon + 1));
  }
  std::ostringstream text;
  text << reply.base();
  return text.str();
}

}  // namespace sparsesync
