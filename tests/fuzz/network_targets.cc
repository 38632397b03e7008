#include "fuzz/network_targets.h"

#include "base/secrets.h"
#include "base/wire.h"
#include "format/frame.h"
#include "http/range.h"
#include "relay/endpoints.h"
#include "store/builtin.h"
#include "stream/broadcast.h"

namespace sparsesync::test {
namespace {

class OneObject final : public ObjectSource {
 public:
  Lookup open(const std::string& key, const Deadline& /*deadline*/) override {
    require_valid_key(key);  // What this throws is a finding.
    return {HeldObject(Buffer(100))};
  }
  void wait_for(const std::string&, Seconds, const Deadline&) override {}
  std::vector<Metric> metrics() override { return {}; }
  std::vector<WorkerState> workers() override { return {}; }
};

void ask_server(const std::string& path, const std::string& header) {
  OneObject objects;
  const Endpoints routes(objects, "token", [] { return std::vector{version_metric(0)}; });
  std::ignore = routes.answer({.method = "GET", .authorization = header}, Deadline());
  const Reply reply = routes.answer(
      {.method = "GET", .path = "/" + path, .authorization = "Bearer token", .range = header},
      Deadline());
  if (reply.range.offset + reply.range.length > reply.content.size()) {
    throw std::logic_error("a reply reaches past its object");
  }
}

void answer_client(const std::string& header) {
  HttpRange range({10, 20});
  range.ask();
  const HttpAnswer answer{206, {{"content-range", header}}};
  range.take(answer, Buffer(50));
  range.conclude(answer);
  if (range.gathered_bytes() > 20) throw std::logic_error("more came than was asked for");
}

}  // namespace

void parse_message(Bytes input) {
  count_sound_frames(input);
  hide_secrets(text_of(input));
  WireReader reader(input, "the input");
  reader.bytes(1);
  const std::string key(text_of(reader.sized()));
  const std::string content(text_of(reader.rest()));
  ask_server(key, content);
  answer_client(content);
  BroadcastReceiver({"an receiver", 1}).deliver(input);
}

std::vector<Buffer> valid_messages() {
  std::vector<Buffer> messages;
  for (const char* key :
       {"index", "manifests/000000000002", "data/000000000001-v0123456789abcdef-0.1"}) {
    for (const char* content : {"bytes=5-20", "bytes 10-29/100", "http://a:b@c:1/d?e"}) {
      Buffer& message = messages.emplace_back(1, 'P');
      put_sized(message, bytes_of(key));
      put_bytes(message, bytes_of(content));
    }
  }
  return messages;
}

}  // namespace sparsesync::test
