#pragma once

#include "stream/client.h"

namespace sparsesync {

// The list of spans, as those who write or check it need it.

// False if it is of another history than the store has now.
[[nodiscard]] bool is_current(const SpanList& list, StreamReader& reader, const Deadline& deadline);

// The listed spans that end at `oldest` or later. A list that cannot be read, or is not current,
// has none.
std::vector<DataRef> retained_spans(StreamReader& reader, const Manifest& head,
                                    std::uint64_t oldest, const Deadline& deadline);

// Downloads a span, and checks its checksums and its two versions. Throws if it is damaged or lost.
std::shared_ptr<const Payloads> download_span(StreamClient& client, const DataRef& span,
                                              const Deadline& deadline);

}  // namespace sparsesync
