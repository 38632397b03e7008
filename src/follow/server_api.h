#pragma once

#include <string>

#include "base/json.h"
#include "http/client.h"
#include "sparsesync/error.h"

namespace sparsesync {

// Status 500: the route exists, and the code behind it raised.
class InternalServerError : public StoreError {
 public:
  using StoreError::StoreError;
};

// An inference server's routes, which take and give JSON. A call throws StoreError if it gets no
// answer or a refusal, CorruptError for an answer that is no JSON object, or TimeoutError.
class ServerApi {
 public:
  // `if_missing` is the remedy for a route that the server lacks.
  ServerApi(const std::string& url, std::string token, std::string if_missing);

  [[nodiscard]] const std::string& url() const { return url_; }
  Json get(const std::string& route, const Deadline& deadline);
  Json post(const std::string& route, const Json& body, const Deadline& deadline);

 private:
  Json send(const std::string& route, std::optional<std::string> body, const Deadline& deadline);

  std::string url_;
  std::string token_;
  std::string if_missing_;
  HttpClient client_{std::nullopt};
};

}  // namespace sparsesync
