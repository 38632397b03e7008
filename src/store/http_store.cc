#include <algorithm>
#include <atomic>
#include <charconv>
#include <regex>

#include "base/back_off.h"
#include "base/fail.h"
#include "base/secrets.h"
#include "http/protocol.h"
#include "http/range.h"
#include "store/builtin.h"
#include "store/unfinished_downloads.h"

namespace sparsesync {
namespace {

constexpr int kParallelTransfers = 4;
constexpr int kParallelSmallReads = 64;
constexpr int kTries = 5;  // In a row, without a new byte.
constexpr int kSilentTries = 2;
constexpr Seconds kLongestPause{2};
constexpr Seconds kLongestRetryAfter{300};
constexpr Seconds kStaticPollInterval{0.1};
constexpr Seconds kPendingPause{0.01};
constexpr std::size_t kMostUnfinished = kParallelSmallReads;
constexpr std::size_t kErrorPageBytes = 4096;

struct Settings {
  std::string token;
  std::optional<std::string> ca_file;
  Seconds longest_silence{30};
};

Settings settings_from(const StoreOptions& options) {
  Settings settings;
  std::optional<fs::path> token_file;
  for (const auto& [name, value] : options) {
    if (name == "token_file") {
      token_file = value;
    } else if (name == "ca_file") {
      settings.ca_file = fs::absolute(File(value, File::Mode::kRead).path());
    } else if (name == "stall_seconds") {
      double seconds = 0;
      const char* end = value.data() + value.size();
      if (std::from_chars(value.data(), end, seconds).ptr != end || !(seconds > 0)) {
        fail<std::invalid_argument>("stall_seconds must be above zero, not {}", quote(value));
      }
      settings.longest_silence = Seconds(seconds);
    } else if (name != "token") {
      fail<std::invalid_argument>(
          "an HTTP store has no option {}. It has token, token_file, ca_file and stall_seconds",
          quote(name));
    }
  }
  const auto token = options.find("token");
  settings.token = token == options.end() ? find_token(token_file)
                                          : checked_token(token->second, "the option 'token'");
  return settings;
}

bool has_object(const HttpAnswer& answer) {
  return answer.status == 200 || answer.status == 206;
}

bool lacks_object(const HttpAnswer& answer) {
  return answer.status == 404 || answer.status == 410;
}

bool may_get_better(const HttpAnswer& answer) {
  if (answer.status == 408 || answer.status == 416 || answer.status == 429) return true;
  return !answer.is_hopeless && (answer.status == 0 || has_object(answer) || answer.status >= 500);
}

// RateLimit has the requests that remain as `r`, and the seconds until there are more as `t`.
std::optional<Seconds> pause_asked_by(const HttpAnswer& answer) {
  const bool is_refused = answer.status == 429 || answer.status == 503;
  const std::optional<std::string> retry = answer.header("Retry-After");
  if (retry && is_refused) return parse_retry_after(*retry);
  const std::string limit = answer.header("RateLimit").value_or("").substr(0, 256);
  if (limit.empty()) return std::nullopt;
  static const std::regex kUsedUp(R"(; *r=0 *; *t=(\d{1,9}))");
  static const std::regex kAny(R"(; *t=(\d{1,9}))");
  std::smatch found;
  if (!std::regex_search(limit, found, kUsedUp) &&
      !(is_refused && std::regex_search(limit, found, kAny)))
    return std::nullopt;
  return Seconds(std::stod(found[1]));
}

class HttpStore final : public Store {
 public:
  HttpStore(const std::string& url, Settings settings)
      : url_(split_http_url(url)),
        name_(hide_secrets(url)),
        settings_(std::move(settings)),
        client_(settings_.ca_file) {}

  [[nodiscard]] std::string name() const override { return name_; }
  [[nodiscard]] int parallel_transfers() const override { return kParallelTransfers; }
  [[nodiscard]] int parallel_small_reads() const override { return kParallelSmallReads; }

  std::optional<Buffer> get(const std::string& key, ByteRange range,
                            const Deadline& deadline) override {
    require_valid_key(key);
    HttpRange body = unfinished_.take(key, range.offset).value_or(HttpRange(range));
    body.set_length(range.length);
    try {
      return gather(key, body, deadline.for_waiting()) ? std::optional(body.release())
                                                       : std::nullopt;
    } catch (...) {
      if (body.gathered_bytes() > 0) unfinished_.keep(key, range.offset, std::move(body));
      throw;
    }
  }

  void wait_for(const std::string& key, Seconds longest, const Deadline& deadline) override {
    require_valid_key(key);
    const Seconds end = deadline.runtime().now() + longest;
    for (Seconds left = longest; left > Seconds(0); left = end - deadline.runtime().now()) {
      const double wait_ms =
          std::ceil(std::min<double>(1000 * left.count(), http_protocol::kLongestWaitMs));
      const HttpAnswer answer =
          send(key,
               {.headers = {fmt::format("{}: {:.0f}", http_protocol::kWaitHeader, wait_ms)},
                .longest_silence = settings_.longest_silence + Seconds(wait_ms / 1000)},
               deadline);
      if (has_object(answer)) return pace_.note_arrival();
      const bool has_waited = lacks_object(answer) && answer.header(http_protocol::kWaitHeader);
      if (has_waited) has_long_polls_ = true;
      // The version came without this bucket. A request that is cut off would cost its connection.
      if (has_long_polls_ && !has_waited && lacks_object(answer) && key.starts_with("data/")) {
        return deadline.sleep(end - deadline.runtime().now(), "waiting for a new version");
      }
      // Whatever is wrong here, the caller's next get reports it.
      if (!has_waited) {
        deadline.sleep(std::min(left, pace_.next_pause(deadline.runtime().now())),
                       "waiting for a new version");
        if (!lacks_object(answer)) return;
      }
    }
  }

 private:
  // False if there is no such object.
  bool gather(const std::string& key, HttpRange& body, const Deadline& deadline) {
    std::uint64_t most_bytes = body.gathered_bytes();
    std::string trouble;
    for (int failures = 0;;) {
      HttpAnswer answer;
      try {
        if (failures > 0) back_off(failures, kLongestPause, deadline);
        answer = ask(key, body, deadline);
      } catch (const TimeoutError& error) {
        if (trouble.empty()) throw;
        fail<TimeoutError>("{} Before that, {} failed: {}.", error.what(), quote(name_), trouble);
      }
      if (lacks_object(answer)) return false;
      if (answer.status == 202 && answer.header(http_protocol::kPendingHeader)) {
        deadline.sleep(kPendingPause, "waiting for a relay to fetch " + key);
        continue;
      }
      trouble =
          has_object(answer) || answer.status == 416 ? body.conclude(answer) : explain(answer);
      if (trouble.empty()) return true;
      failures = body.gathered_bytes() > most_bytes ? 0 : failures + 1;
      most_bytes = std::max(most_bytes, body.gathered_bytes());
      if (failures >= (answer.was_silent ? kSilentTries : kTries) || !may_get_better(answer)) {
        fail<StoreError>("cannot get {} from {}: {}.", key, quote(name_), trouble);
      }
    }
  }

  HttpAnswer ask(const std::string& key, HttpRange& body, const Deadline& deadline) {
    std::size_t page_bytes = 0;
    // An error page is read only to keep the connection. It may echo a secret, so it is not shown.
    const auto take = [&](const HttpAnswer& answer, Bytes piece) {
      return has_object(answer) ? body.take(answer, piece)
                                : (page_bytes += piece.size()) <= kErrorPageBytes;
    };
    return send(key, {{}, body.ask(), take, settings_.longest_silence}, deadline);
  }

  HttpAnswer send(const std::string& key, HttpRequest request, const Deadline& deadline) {
    Runtime& runtime = deadline.runtime();
    deadline.sleep(Seconds(resume_at_) - runtime.now(), "waiting as long as the server asked");
    request.url = url_.first + escaped(key) + url_.second;
    // Objects in data/ and meta/ never change. The others are asked for before they exist, or may
    // be replaced.
    if (!key.starts_with("data/") && !key.starts_with("meta/"))
      request.headers.emplace_back("Cache-Control: no-cache");
    if (!settings_.token.empty()) {
      request.headers.push_back("Authorization: Bearer " + settings_.token);
    }
    HttpAnswer answer = client_.send(request, deadline);
    if (const std::optional<Seconds> pause = pause_asked_by(answer)) {
      resume_at_ = (runtime.now() + std::min(*pause, kLongestRetryAfter)).count();
    }
    return answer;
  }

  [[nodiscard]] std::string explain(const HttpAnswer& answer) const {
    if (answer.is_hopeless && answer.failure.find("certificate") != std::string::npos) {
      return answer.failure + ". To trust a private authority, set the store's option ca_file";
    }
    if (answer.failure.find("wrong version number") != std::string::npos) {
      return "it does not speak TLS. Use http://, or put nginx in front";
    }
    if (answer.status == 0 || answer.is_hopeless) return answer.failure;
    if (answer.status == 401 || answer.status == 403) {
      return fmt::format("access was refused with status {}. {}{}", answer.status,
                         settings_.token.empty()
                             ? "If it needs a token, set SPARSESYNC_TOKEN or the option token_file"
                             : "Check the token",
                         answer.status == 403 ? ". If it is an S3 bucket, allow s3:ListBucket, "
                                                "without which a missing object is refused too"
                                              : "");
    }
    return fmt::format("it answered with status {}{}", answer.status,
                       answer.status == 502
                           ? ", so it cannot reach what lies behind it. See its log"
                       : answer.status == 400 && !settings_.token.empty()
                           ? ". It was sent a token, which a cloud's own server refuses: if it "
                             "needs none, unset SPARSESYNC_TOKEN"
                           : "");
  }

  static std::string escaped(const std::string& key) {
    std::string out;
    for (const unsigned char letter : key) {
      const bool is_plain = letter < 128 && (std::isalnum(letter) != 0 || letter == '/' ||
                                             letter == '-' || letter == '.');
      out += is_plain ? std::string(1, static_cast<char>(letter)) : fmt::format("%{:02X}", letter);
    }
    return out;
  }

  const std::pair<std::string, std::string> url_;
  const std::string name_;
  const Settings settings_;
  HttpClient client_;
  PollPace pace_{kStaticPollInterval};
  std::atomic<bool> has_long_polls_ = false;
  std::atomic<double> resume_at_ = 0;
  UnfinishedDownloads<HttpRange> unfinished_{kMostUnfinished};
};

}  // namespace

std::shared_ptr<Store> open_http_store(const std::string& url, const StoreOptions& options) {
  return std::make_shared<HttpStore>(url, settings_from(options));
}

}  // namespace sparsesync
