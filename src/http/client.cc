#include "http/client.h"

#include <curl/curl.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <ctime>

#include "base/fail.h"
#include "base/number.h"
#include "http/url.h"

namespace sparsesync {
namespace {

constexpr int kPollMs = 20;
constexpr long kMostRedirects = 5;
constexpr long kReceiveBytes = 256L * 1024;
constexpr std::size_t kMostHeaders = 256;

template <typename Handle, auto Free>
using Owned = std::unique_ptr<Handle, std::integral_constant<decltype(Free), Free>>;

// A wheel carries a libcurl that looks for them where the system that built it had them.
const char* certificates_that_libcurl_misses() {
  static const char* const found = []() -> const char* {
    const char* usual = curl_version_info(CURLVERSION_NOW)->cainfo;
    if (usual == nullptr || ::access(usual, R_OK) == 0) return nullptr;
    for (const char* path :
         {"/etc/ssl/certs/ca-certificates.crt", "/etc/pki/ca-trust/extracted/pem/tls-ca-bundle.pem",
          "/etc/ssl/ca-bundle.pem"}) {
      if (::access(path, R_OK) == 0) return path;
    }
    return nullptr;
  }();
  return found;
}

std::string trimmed(std::string_view text) {
  text.remove_prefix(std::min(text.size(), text.find_first_not_of(" \t")));
  return std::string(text.substr(0, text.find_last_not_of(" \t\r\n") + 1));
}

bool is_hopeless(CURLcode code) {
  return code == CURLE_PEER_FAILED_VERIFICATION || code == CURLE_SSL_CACERT_BADFILE ||
         code == CURLE_TOO_MANY_REDIRECTS || code == CURLE_UNSUPPORTED_PROTOCOL ||
         code == CURLE_URL_MALFORMAT;
}

// What libcurl's callbacks fill in.
struct Exchange {
  const HttpRequest& request;
  CURL* easy = nullptr;
  HttpAnswer answer;
  bool has_heard = false;
  bool has_had_enough = false;
  std::exception_ptr thrown;
};

std::size_t on_header(char* data, std::size_t /*one*/, std::size_t bytes, void* context) {
  Exchange& exchange = *static_cast<Exchange*>(context);
  exchange.has_heard = true;
  try {
    const std::string_view line(data, bytes);
    const std::size_t colon = line.find(':');
    if (line.starts_with("HTTP/")) {
      exchange.answer.headers.clear();
    } else if (colon != std::string_view::npos && exchange.answer.headers.size() < kMostHeaders) {
      exchange.answer.headers[lower_case(trimmed(line.substr(0, colon)))] =
          trimmed(line.substr(colon + 1));
    }
    return bytes;
  } catch (...) {
    exchange.thrown = std::current_exception();
    return 0;
  }
}

std::size_t on_body(char* data, std::size_t /*one*/, std::size_t bytes, void* context) {
  Exchange& exchange = *static_cast<Exchange*>(context);
  exchange.has_heard = true;
  try {
    curl_easy_getinfo(exchange.easy, CURLINFO_RESPONSE_CODE, &exchange.answer.status);
    const Bytes piece(reinterpret_cast<const std::uint8_t*>(data), bytes);
    if (exchange.request.take(exchange.answer, piece)) return bytes;
    exchange.has_had_enough = true;
  } catch (...) {
    exchange.thrown = std::current_exception();
  }
  return 0;
}

}  // namespace

// The multi interface, because it alone returns often enough to honour a deadline.
class HttpClient::Connection {
 public:
  Connection() : multi_(curl_multi_init()) {
    if (!multi_) throw std::bad_alloc();
  }

  HttpAnswer send(const HttpRequest& request, const std::optional<std::string>& ca_file,
                  const Deadline& deadline) {
    Exchange exchange{request};
    Owned<curl_slist, curl_slist_free_all> headers;
    for (const std::string& header : request.headers) {
      headers.reset(curl_slist_append(headers.release(), header.c_str()));
    }
    const auto remove = [this](CURL* handle) {
      curl_multi_remove_handle(multi_.get(), handle);
      curl_easy_cleanup(handle);
    };
    const std::unique_ptr<CURL, decltype(remove)> easy(curl_easy_init(), remove);
    if (!easy) throw std::bad_alloc();
    exchange.easy = easy.get();
    configure(exchange, headers.get(), ca_file);
    curl_multi_add_handle(multi_.get(), easy.get());
    const std::optional<CURLcode> code = run(exchange, deadline);
    if (exchange.thrown) std::rethrow_exception(exchange.thrown);
    HttpAnswer& answer = exchange.answer;
    curl_easy_getinfo(easy.get(), CURLINFO_RESPONSE_CODE, &answer.status);
    if (!code) {
      answer.failure = fmt::format("it was silent for {:g} s", request.longest_silence.count());
      answer.was_silent = true;
    } else if (code != CURLE_OK && !exchange.has_had_enough) {
      answer.failure = printable(error_[0] != '\0' ? error_.data() : curl_easy_strerror(*code));
      answer.is_hopeless = is_hopeless(*code);
    }
    return std::move(answer);
  }

 private:
  void configure(Exchange& exchange, curl_slist* headers,
                 const std::optional<std::string>& ca_file) {
    const auto set = [&](CURLoption option, auto value) {
      curl_easy_setopt(exchange.easy, option, value);
    };
    const HttpRequest& request = exchange.request;
    error_[0] = '\0';
    set(CURLOPT_ERRORBUFFER, error_.data());
    set(CURLOPT_URL, request.url.c_str());
    set(CURLOPT_HTTPHEADER, headers);
    set(CURLOPT_NOBODY, request.take ? 0L : 1L);
    if (request.body) set(CURLOPT_POSTFIELDS, request.body->c_str());
    set(CURLOPT_USERAGENT, "sparsesync/" SPARSESYNC_VERSION);
    // libcurl gives credentials to the first host only.
    set(CURLOPT_FOLLOWLOCATION, request.body ? 0L : 1L);
    set(CURLOPT_MAXREDIRS, kMostRedirects);
    const bool is_secure = scheme_of(request.url) == "https";
#if CURL_AT_LEAST_VERSION(7, 85, 0)
    set(CURLOPT_REDIR_PROTOCOLS_STR, is_secure ? "https" : "http,https");
#else
    set(CURLOPT_REDIR_PROTOCOLS, long{CURLPROTO_HTTPS | (is_secure ? 0 : CURLPROTO_HTTP)});
#endif
    if (!request.may_use_proxy) set(CURLOPT_PROXY, "");
    set(CURLOPT_NOSIGNAL, 1L);
    set(CURLOPT_TCP_KEEPALIVE, 1L);
    set(CURLOPT_BUFFERSIZE, kReceiveBytes);
    const char* certificates = ca_file ? ca_file->c_str() : certificates_that_libcurl_misses();
    if (certificates != nullptr) set(CURLOPT_CAINFO, certificates);
    set(CURLOPT_HEADERFUNCTION, on_header);
    set(CURLOPT_HEADERDATA, &exchange);
    set(CURLOPT_WRITEFUNCTION, on_body);
    set(CURLOPT_WRITEDATA, &exchange);
  }

  // Absent if the server fell silent.
  std::optional<CURLcode> run(Exchange& exchange, const Deadline& deadline) {
    auto heard_at = std::chrono::steady_clock::now();
    const std::stop_callback wake(deadline.stop_token(),
                                  [this] { curl_multi_wakeup(multi_.get()); });
    while (true) {
      int running = 0;
      if (curl_multi_perform(multi_.get(), &running) != CURLM_OK) return CURLE_FAILED_INIT;
      int queued = 0;
      if (const CURLMsg* done = curl_multi_info_read(multi_.get(), &queued)) {
        return done->data.result;
      }
      if (std::exchange(exchange.has_heard, false)) heard_at = std::chrono::steady_clock::now();
      if (std::chrono::steady_clock::now() - heard_at > exchange.request.longest_silence)
        return std::nullopt;
      deadline.check(fmt::format("waiting for {}", quote(exchange.request.url)));
      curl_multi_poll(multi_.get(), nullptr, 0, kPollMs, nullptr);
    }
  }

  std::array<char, CURL_ERROR_SIZE> error_{};
  Owned<CURLM, curl_multi_cleanup> multi_;
};

std::optional<std::string> HttpAnswer::header(std::string_view name) const {
  const auto found = headers.find(lower_case(name));
  return found == headers.end() ? std::nullopt : std::optional(found->second);
}

HttpClient::HttpClient(std::optional<std::string> ca_file)
    : ca_file_(std::move(ca_file)), process_(::getpid()) {
  static const CURLcode kStarted = curl_global_init(CURL_GLOBAL_DEFAULT);
  if (kStarted != CURLE_OK) {
    fail<StoreError>("libcurl cannot start: {}.", curl_easy_strerror(kStarted));
  }
}

HttpClient::~HttpClient() {
  disown_if_forked();
}

// The sockets are the parent's too. Even closing one would write to it, under TLS.
void HttpClient::disown_if_forked() {
  if (std::exchange(process_, ::getpid()) == ::getpid()) return;
  for (std::unique_ptr<Connection>& connection : idle_) std::ignore = connection.release();
  idle_.clear();
}

std::unique_ptr<HttpClient::Connection> HttpClient::borrow() {
  const std::lock_guard lock(mutex_);
  disown_if_forked();
  if (idle_.empty()) return std::make_unique<Connection>();
  std::unique_ptr<Connection> connection = std::move(idle_.back());
  idle_.pop_back();
  return connection;
}

HttpAnswer HttpClient::send(const HttpRequest& request, const Deadline& deadline) {
  std::unique_ptr<Connection> connection = borrow();
  HttpAnswer answer = connection->send(request, ca_file_, deadline);
  const std::lock_guard lock(mutex_);
  // After a broken link, the other connections are likely to be dead too.
  if (!answer.failure.empty()) idle_.clear();
  idle_.push_back(std::move(connection));
  return answer;
}

std::pair<std::string, std::string> split_http_url(const std::string& url) {
  const Owned<CURLU, curl_url_cleanup> parsed(curl_url());
  if (url.find('\0') != std::string::npos || url.find('#') != std::string::npos ||
      url.find(":///") == url.find(':') ||
      curl_url_set(parsed.get(), CURLUPART_URL, url.c_str(), 0) != CURLUE_OK) {
    // Where a password in it ends cannot be told, so none of it is shown.
    fail<std::invalid_argument>(
        "the URL is not like http://host:port/path. Write spaces and other signs as %XX");
  }
  const std::size_t query = std::min(url.find('?'), url.size());
  std::string front = url.substr(0, query);
  if (!front.ends_with('/')) front += '/';
  return {std::move(front), url.substr(query)};
}

Seconds parse_retry_after(const std::string& text) {
  if (const auto seconds = parse_number(text)) return Seconds(*seconds);
  return Seconds(
      std::max<std::time_t>(curl_getdate(text.c_str(), nullptr) - std::time(nullptr), 0));
}

}  // namespace sparsesync
