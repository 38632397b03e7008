#include "maintain/span_list.h"

namespace sparsesync {

bool is_current(const SpanList& list, StreamReader& reader, const Deadline& deadline) {
  bool matches = list.spans.empty();
  if (!matches)
    catch_damage(
        [&] { matches = reader.manifest(list.version, deadline)->checksum == list.checksum; });
  return matches;
}

std::vector<DataRef> retained_spans(StreamReader& reader, const Manifest& head,
                                    std::uint64_t oldest, const Deadline& deadline) {
  std::vector<DataRef> spans;
  do_without_spans_on_failure([&] {
    SpanList list = reader.span_list(head, deadline);
    if (is_current(list, reader, deadline)) spans = std::move(list.spans);
  });
  std::erase_if(spans, [&](const DataRef& span) { return span.attempt.version < oldest; });
  return spans;
}

std::shared_ptr<const Payloads> download_span(StreamClient& client, const DataRef& span,
                                              const Deadline& deadline) {
  StreamReader& reader = client.reader();
  client.fetcher().keep_only({});
  reader.span_table(span, deadline);
  return download(client.fetcher(), *reader.manifest(span.attempt.version, deadline), span, {},
                  deadline);
}

}  // namespace sparsesync
