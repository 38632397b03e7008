#pragma once

#include "stream/client.h"

namespace sparsesync {

// The list of spans, as those who write or check it need it.

// Empty if it is of another history than the store has now. Throws CorruptError.
SpanList read_span_list(StreamReader& reader, const Manifest& head, const Deadline& deadline);

// The listed spans that end at `oldest` or later. Retention has removed the others. A damaged list
// has none.
std::vector<DataRef> retained_spans(StreamReader& reader, const Manifest& head,
                                    std::uint64_t oldest, const Deadline& deadline);

// Downloads a span, and checks its checksums and its two versions. Throws if it is damaged or lost.
std::shared_ptr<const Payloads> download_span(StreamClient& client, const DataRef& span,
                                              const Deadline& deadline);

}  // namespace sparsesync
