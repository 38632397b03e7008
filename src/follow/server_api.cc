#include "follow/server_api.h"

#include <sstream>

#include "base/bounds.h"
#include "base/fail.h"
#include "http/url.h"

namespace sparsesync {
namespace {

constexpr std::size_t kLongestAnswerBytes = 64 * limits::kMiB;
constexpr std::size_t kShownAnswerBytes = 400;

std::string server_root(const std::string& url) {
  const bool is_http = scheme_of(url) == "http" || scheme_of(url) == "https";
  if (!is_http || url.find_first_of("?# ") != std::string::npos) {
    fail<std::invalid_argument>("a server's URL is like http://host:port, not {}{}", quote(url),
                                scheme_of(url).empty() && url.find(':') != std::string::npos
                                    ? ""
                                    : ". The store comes before the servers");
  }
  std::string root = split_http_url(with_lower_case_scheme(url)).first;
  // That is how OpenAI clients are given the server, and its own routes lie beside it.
  if (root.ends_with("/v1/")) root.resize(root.size() - 3);
  // And this is how --metrics announces its address.
  if (root.ends_with("/metrics/")) root.resize(root.size() - 8);
  return root;
}

Json parse_answer(const std::string& text, const std::string& route) {
  try {
    return parse_json_object(text, "the answer to /" + route);
  } catch (const CorruptError& error) {
    throw StoreError(error.what());
  }
}

}  // namespace

ServerApi::ServerApi(const std::string& url, ServerKey key, std::string if_missing)
    : url_(server_root(url)), key_(std::move(key)), if_missing_(std::move(if_missing)) {}

Json ServerApi::get(const std::string& route, const Deadline& deadline) {
  return parse_answer(send(route, std::nullopt, deadline), route);
}

Json ServerApi::post(const std::string& route, const Json& body, const Deadline& deadline) {
  return parse_answer(send(route, body, deadline), route);
}

std::string ServerApi::send(const std::string& route, const std::optional<Json>& body,
                            const Deadline& deadline) {
  std::string text;
  const auto take = [&](const HttpAnswer&, Bytes piece) {
    text.append(piece.begin(), piece.end());
    return text.size() <= kLongestAnswerBytes;
  };
  HttpRequest request{url_ + route,
                      {"Content-Type: application/json"},
                      take,
                      Seconds::max(),
                      body ? std::optional(body->dump()) : std::nullopt};
  // A proxy is for leaving the site, and must not see the servers' key.
  request.may_use_proxy = false;
  if (!key_.token.empty()) request.headers.push_back("Authorization: Bearer " + key_.token);
  const HttpAnswer answer = client_.send(request, deadline.for_waiting());

  const std::string what = "/" + route.substr(0, route.find('?'));
  if (!answer.failure.empty()) fail<StoreError>("{} got no answer: {}.", what, answer.failure);
  if (answer.status == 200) return text;
  const int status = static_cast<int>(answer.status);
  if (status == 404)
    throw ServerRefusal(status, fmt::format("it has no route {}. {}", what, if_missing_));
  throw ServerRefusal(status, fmt::format("{} answered with status {}: {}.{}", what, status,
                                          printable(text.substr(0, kShownAnswerBytes)),
                                          status == 401 || status == 403 ? " " + key_.remedy : ""));
}

bool is_older(const Json& release, std::array<int, 3> other) {
  std::array<int, 3> numbers{};
  char dot = 0;
  std::istringstream(release.is_string() ? release.get<std::string>() : "") >> numbers[0] >> dot >>
      numbers[1] >> dot >> numbers[2];
  // A build from a checkout with no tags calls itself 0.0.0 or 0.1.dev.
  return numbers < other && numbers > std::array{0, 1, 0};
}

void require_release(std::string_view engine, const Json& release, std::array<int, 3> oldest) {
  if (!is_older(release, oldest)) return;
  fail<UnsupportedError>(
      "it runs {} {}, which the follower cannot drive. It needs {}.{}.{} or later.", engine,
      printable(release.get<std::string>()), oldest[0], oldest[1], oldest[2]);
}

}  // namespace sparsesync
