#pragma once

#include <sys/types.h>

#include <functional>
#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "sparsesync/bytes.h"
#include "sparsesync/runtime.h"

namespace sparsesync {

struct HttpAnswer {
  long status = 0;                             // Zero if none came.
  std::map<std::string, std::string> headers;  // By their names in lower case.
  std::string failure;                         // Why the exchange broke off, if it did.
  bool is_hopeless = false;                    // That failure would only repeat.
  bool was_silent = false;

  [[nodiscard]] std::optional<std::string> header(std::string_view name) const;
};

struct HttpRequest {
  std::string url;
  std::vector<std::string> headers;
  // Gets the body piece by piece, and returns false once it has had enough. Without it, the request
  // is a HEAD.
  std::function<bool(const HttpAnswer&, Bytes piece)> take;
  Seconds longest_silence{0};
  std::optional<std::string> body;  // Makes it a POST, which follows no redirect.
  bool may_use_proxy = true;
};

// Makes single requests with libcurl, over connections that it keeps. Any thread may call.
class HttpClient {
 public:
  explicit HttpClient(std::optional<std::string> ca_file);
  ~HttpClient();
  HttpClient(const HttpClient&) = delete;
  HttpClient& operator=(const HttpClient&) = delete;

  // Throws only what the deadline and `take` throw.
  HttpAnswer send(const HttpRequest& request, const Deadline& deadline);

 private:
  class Connection;

  std::unique_ptr<Connection> borrow();
  void disown_if_forked();

  std::optional<std::string> ca_file_;
  std::mutex mutex_;
  pid_t process_;
  std::vector<std::unique_ptr<Connection>> idle_;
};

// Splits a URL into what comes before a key and what comes after it. Throws std::invalid_argument.
std::pair<std::string, std::string> split_http_url(const std::string& url);
// What a Retry-After header asks for, given as seconds or as a date.
Seconds parse_retry_after(const std::string& text);

}  // namespace sparsesync
