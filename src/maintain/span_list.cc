#include "maintain/span_list.h"

#include "base/fail.h"
#include "stream/objects.h"

namespace sparsesync {

SpanList read_span_list(StreamReader& reader, const Manifest& head, const Deadline& deadline) {
  SpanList list = reader.span_list(head, deadline);
  bool is_current = false;
  catch_damage([&] {
    is_current =
        !list.spans.empty() && reader.manifest(list.version, deadline)->checksum == list.checksum;
  });
  return is_current ? std::move(list) : SpanList();
}

std::vector<DataRef> retained_spans(StreamReader& reader, const Manifest& head,
                                    std::uint64_t oldest, const Deadline& deadline) {
  std::vector<DataRef> spans;
  catch_damage([&] { spans = read_span_list(reader, head, deadline).spans; });
  std::erase_if(spans, [&](const DataRef& span) { return span.attempt.version < oldest; });
  return spans;
}

std::shared_ptr<const Payloads> download_span(StreamClient& client, const DataRef& span,
                                              const Deadline& deadline) {
  StreamReader& reader = client.reader();
  client.fetcher().keep_only({});
  const ManifestPtr to = reader.manifest(span.attempt.version, deadline);
  std::shared_ptr<const Payloads> payloads = download(client.fetcher(), *to, span, {}, deadline);
  if (to_hex(payloads->table().from.value()) !=
      reader.manifest(span.from.value(), deadline)->digest) {
    fail_damaged(describe_object(reader.store(), keys::table(span.attempt)),
                 "it starts from another version");
  }
  return payloads;
}

}  // namespace sparsesync
