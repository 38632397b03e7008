#pragma once

#include <array>
#include <string>

#include "base/json.h"
#include "http/client.h"
#include "sparsesync/error.h"

namespace sparsesync {

// An answer whose status is not 200.
class ServerRefusal : public StoreError {
 public:
  ServerRefusal(int code, const std::string& message) : StoreError(message), status(code) {}

  int status;
};

struct ServerKey {
  std::string token;   // May be empty.
  std::string remedy;  // For a server that refuses it.
};

// An inference server's routes, which take JSON. A call throws StoreError if it gets no answer or
// a bad one, or TimeoutError.
class ServerApi {
 public:
  // `if_missing` is the remedy for a route that the server lacks.
  ServerApi(const std::string& url, ServerKey key, std::string if_missing);

  [[nodiscard]] const std::string& url() const { return url_; }
  // A POST if it has a body, and otherwise a GET.
  std::string send(const std::string& route, const std::optional<Json>& body,
                   const Deadline& deadline);
  // These two are for routes that answer with a JSON object.
  Json get(const std::string& route, const Deadline& deadline);
  Json post(const std::string& route, const Json& body, const Deadline& deadline);

 private:
  std::string url_;
  ServerKey key_;
  std::string if_missing_;
  HttpClient client_{std::nullopt};
};

// Throws UnsupportedError for a release before `oldest`. A build that has no number passes.
void require_release(std::string_view engine, const Json& release, std::array<int, 3> oldest);
[[nodiscard]] bool is_older(const Json& release, std::array<int, 3> other);

}  // namespace sparsesync
