#include "follow/server_api.h"

#include "base/bounds.h"
#include "base/fail.h"
#include "http/url.h"

namespace sparsesync {
namespace {

constexpr std::size_t kLongestAnswerBytes = 4 * limits::kMiB;
constexpr std::size_t kShownAnswerBytes = 400;

std::string server_root(const std::string& url) {
  const bool is_http = scheme_of(url) == "http" || scheme_of(url) == "https";
  if (!is_http || url.find_first_of("?# ") != std::string::npos) {
    fail<std::invalid_argument>(
        "a server's URL is like http://host:port, not {}. Name the store first", quote(url));
  }
  std::string root = split_http_url(with_lower_case_scheme(url)).first;
  // That is how OpenAI clients are given the server, and its own routes lie beside it.
  if (root.ends_with("/v1/")) root.resize(root.size() - 3);
  return root;
}

}  // namespace

ServerApi::ServerApi(const std::string& url, std::string token, std::string if_missing)
    : url_(server_root(url)), token_(std::move(token)), if_missing_(std::move(if_missing)) {}

Json ServerApi::get(const std::string& route, const Deadline& deadline) {
  return send(route, std::nullopt, deadline);
}

Json ServerApi::post(const std::string& route, const Json& body, const Deadline& deadline) {
  return send(route, body.dump(), deadline);
}

Json ServerApi::send(const std::string& route, std::optional<std::string> body,
                     const Deadline& deadline) {
  std::string text;
  const auto take = [&](const HttpAnswer&, Bytes piece) {
    text.append(piece.begin(), piece.end());
    return text.size() <= kLongestAnswerBytes;
  };
  HttpRequest request{
      url_ + route, {"Content-Type: application/json"}, take, Seconds::max(), std::move(body)};
  // A proxy is for leaving the site, and must not see the servers' key.
  request.may_use_proxy = false;
  if (!token_.empty()) request.headers.push_back("Authorization: Bearer " + token_);
  const HttpAnswer answer = client_.send(request, deadline.for_waiting());

  const std::string what = "/" + route.substr(0, route.find('?'));
  if (!answer.failure.empty()) fail<StoreError>("{} got no answer: {}.", what, answer.failure);
  if (answer.status == 404) fail<StoreError>("it has no route {}. {}", what, if_missing_);
  if (answer.status == 401 || answer.status == 403) {
    fail<StoreError>("{} was refused with status {}. Put its API key in SPARSESYNC_SERVER_KEY.",
                     what, answer.status);
  }
  if (answer.status != 200) {
    const std::string message = fmt::format("{} answered with status {}: {}.", what, answer.status,
                                            printable(text.substr(0, kShownAnswerBytes)));
    if (answer.status == 500) throw InternalServerError(message);
    throw StoreError(message);
  }
  return text.empty() ? Json::object() : parse_json_object(text, "the answer to " + what);
}

}  // namespace sparsesync
