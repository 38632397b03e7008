#include "relay/endpoints.h"

#include <strings.h>

#include "base/fail.h"
#include "base/number.h"
#include "base/secrets.h"
#include "format/keys.h"
#include "http/protocol.h"
#include "store/builtin.h"

namespace sparsesync {
namespace {

Reply with_header(Reply reply, std::string header) {
  reply.headers.push_back(std::move(header));
  return reply;
}

// Absent unless it is one well-formed range, since a server may ignore any other.
std::optional<ByteRange> parse_range(std::string_view text, std::uint64_t object_bytes) {
  const std::size_t dash = text.find('-');
  if (!text.starts_with("bytes=") || dash == std::string_view::npos) return std::nullopt;
  const std::optional<std::uint64_t> first = parse_number(text.substr(6, dash - 6));
  const std::optional<std::uint64_t> last =
      dash + 1 == text.size() && first ? UINT64_MAX : parse_number(text.substr(dash + 1));
  if (dash == 6 && last)
    return clip({object_bytes - std::min(*last, object_bytes), *last}, object_bytes);
  if (!first || !last || *last < *first) return std::nullopt;
  return clip({*first, std::min(*last - *first, object_bytes) + 1}, object_bytes);
}

Reply object_reply(const Query& query, const HeldObject& content) {
  const std::string tag = '"' + content.tag() + '"';
  // A location can be reused, so even a manifest must not be kept by a cache.
  Reply reply{200,
              {"Content-Type: application/octet-stream", "Accept-Ranges: bytes", "ETag: " + tag,
               "Cache-Control: no-cache"},
              content,
              {0, content.size()},
              true};
  const std::optional<ByteRange> range = parse_range(query.range, content.size());
  if (!range || (!query.if_range.empty() && query.if_range != tag)) return reply;
  if (range->length == 0) {
    return with_header(plain_reply(416, "The range lies outside the object."),
                       fmt::format("Content-Range: bytes */{}", content.size()));
  }
  reply.status = 206;
  reply.range = *range;
  return with_header(std::move(reply),
                     fmt::format("Content-Range: bytes {}-{}/{}", range->offset,
                                 range->offset + range->length - 1, content.size()));
}

}  // namespace

Reply plain_reply(int status, std::string_view text) {
  Buffer line(text.begin(), text.end());
  line.push_back('\n');
  const ByteRange all{0, line.size()};
  return {status,
          {"Content-Type: text/plain; version=0.0.4; charset=utf-8", "Cache-Control: no-store"},
          HeldObject(std::move(line)),
          all};
}

Endpoints::Endpoints(ObjectSource& objects, std::string token, Metrics server_metrics)
    : objects_(objects), token_(std::move(token)), server_metrics_(std::move(server_metrics)) {}

Reply Endpoints::answer(const Query& query, const Deadline& deadline) const {
  if (query.fault != 0) return plain_reply(query.fault, "Send a short, plain HTTP request.");
  if (query.path != "/healthz" && !is_let_in(query)) {
    return with_header(plain_reply(401, "The token is missing or wrong."),
                       "WWW-Authenticate: Bearer");
  }
  if (query.method != "GET" && query.method != "HEAD") {
    return with_header(plain_reply(405, "This server can only be read."), "Allow: GET, HEAD");
  }
  if (query.path == "/healthz") return plain_reply(200, "ok");
  if (query.path == "/metrics") return answer_metrics();
  if (query.path == "/status") {
    const Json status = {{"workers", objects_.workers()}};
    Reply reply = plain_reply(200, status.dump(-1, ' ', true, Json::error_handler_t::replace));
    reply.headers.front() = "Content-Type: application/json";
    return reply;
  }
  if (!query.path.starts_with('/') || !keys::is_in_stream(query.path.substr(1))) {
    return plain_reply(404, "A stream has no such object.");
  }
  try {
    return answer_object(query, deadline);
  } catch (const TimeoutError&) {
    return plain_reply(503, "The server is stopping.");
  } catch (const Error&) {
    return plain_reply(502, "The object cannot be had now.");
  }
}

bool Endpoints::is_let_in(const Query& query) const {
  constexpr std::string_view kScheme = "Bearer ";
  return token_.empty() ||
         (::strncasecmp(query.authorization.c_str(), kScheme.data(), kScheme.size()) == 0 &&
          is_same_secret(std::string_view(query.authorization).substr(kScheme.size()), token_));
}

Reply Endpoints::answer_object(const Query& query, const Deadline& deadline) const {
  const std::string key = query.path.substr(1);
  const std::chrono::milliseconds wait(
      std::min(parse_number(query.wait).value_or(0), http_protocol::kLongestWaitMs));
  const Seconds start = deadline.runtime().now();
  Lookup found = objects_.open(key, deadline);
  if (!found.content && !found.is_pending && wait.count() > 0) {
    objects_.wait_for(key, wait, deadline);
    found = objects_.open(key, deadline);
  }
  if (found.content) return object_reply(query, *found.content);
  if (found.is_pending) {
    return with_header(plain_reply(202, "The object is on its way. Ask again."),
                       fmt::format("{}: 1", http_protocol::kPendingHeader));
  }
  Reply absent = plain_reply(404, "The object does not exist.");
  if (wait.count() == 0 || deadline.runtime().now() - start < wait) return absent;
  return with_header(std::move(absent),
                     fmt::format("{}: {}", http_protocol::kWaitHeader, wait.count()));
}

Reply Endpoints::answer_metrics() const {
  std::vector<Metric> metrics = server_metrics_();
  for (Metric& metric : objects_.metrics()) metrics.push_back(std::move(metric));
  std::string text;
  std::string last_family;
  for (const Metric& metric : metrics) {
    const std::string family = metric.name.substr(0, metric.name.find('{'));
    if (std::exchange(last_family, family) != family) {
      text += fmt::format("# HELP {0} {1}\n# TYPE {0} {2}\n", family, metric.help,
                          family.ends_with("_total") ? "counter" : "gauge");
    }
    text += fmt::format("{} {}\n", metric.name, metric.value);
  }
  text.pop_back();
  return plain_reply(200, text);
}

}  // namespace sparsesync
