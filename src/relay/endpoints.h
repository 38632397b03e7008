#pragma once

#include <functional>
#include <string>
#include <vector>

#include "http/request_reader.h"
#include "relay/object_source.h"
#include "sparsesync/store.h"

namespace sparsesync {

struct Reply {
  int status = 200;
  std::vector<std::string> headers;
  HeldObject content;
  ByteRange range;
  bool is_object = false;
};

// A reply that has only a line of text.
Reply plain_reply(int status, std::string_view text);

// Decides what each request gets. Any thread may call.
class Endpoints {
 public:
  using Metrics = std::function<std::vector<Metric>()>;

  // An empty token lets everybody in.
  Endpoints(ObjectSource& objects, std::string token, Metrics server_metrics);

  [[nodiscard]] Reply answer(const Query& query, const Deadline& deadline) const;

 private:
  [[nodiscard]] bool is_let_in(const Query& query) const;
  [[nodiscard]] Reply answer_object(const Query& query, const Deadline& deadline) const;
  [[nodiscard]] Reply answer_metrics() const;

  ObjectSource& objects_;
  std::string token_;
  Metrics server_metrics_;
};

}  // namespace sparsesync
