#pragma once

#include <functional>
#include <string>
#include <vector>

#include "relay/object_source.h"
#include "relay/request_reader.h"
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
// The status line and the headers.
std::string head_of(const Reply& reply, bool keeps_alive);

// Decides what each request gets. Any thread may call.
class Routes {
 public:
  using Metrics = std::function<std::vector<Metric>()>;

  // An empty token lets everybody in.
  Routes(ObjectSource& objects, std::string token, Metrics server_metrics);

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
