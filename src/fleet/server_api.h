#pragma once

#include <string>

#include "base/json.h"
#include "store/http_client.h"

namespace sparsesync {

// An inference server's routes, which take and give JSON. Any failure is a StoreError.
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
