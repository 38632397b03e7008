#pragma once

#include <map>

#include "delta/scratch_weights.h"
#include "maintain/ladder.h"
#include "ranks/collective.h"
#include "stream/client.h"

namespace sparsesync {

struct Compacted {
  std::uint64_t added = 0;
  std::uint64_t added_bytes = 0;
  std::uint64_t removed = 0;
  std::exception_ptr damage;  // Why the first span that could not be built was left out.
};

// Keeps a stream's spans those of the ladder. It writes nothing that another process depends on, so
// it is safe beside publishers, readers, retention and other compactors.
class Compactor {
 public:
  // Without a base, it holds a temporary copy of the weights in `folder`.
  Compactor(StreamClient& client, fs::path folder) : client_(client), folder_(std::move(folder)) {}

  // `oldest` is the first version that can be rebuilt.
  Compacted update(const Manifest& head, std::uint64_t oldest, GroupCall& call);
  // Downloads every span, and removes those that are damaged or lost. Returns how many.
  std::uint64_t remove_damaged(const Manifest& head, const Deadline& deadline);

 private:
  struct Copy {
    ManifestPtr version;
    std::unique_ptr<ScratchWeights> weights;
  };

  [[nodiscard]] bool can_start_at(std::uint64_t version, std::uint64_t oldest) const;
  void build(SpanEnds ends, const Manifest& head, Compacted& result, GroupCall& call);
  Chain chain_to(const ManifestPtr& version, const DigestedWeights* live,
                 std::uint64_t live_version, CallContext& context);
  Chain chain_from_copy(const ManifestPtr& version, CallContext& context);
  std::uint64_t remove_foreign(const Manifest& head, const Deadline& deadline);
  void read_list(const Manifest& head, const Deadline& deadline);
  void write_list(const Manifest& head, const Deadline& deadline);
  [[nodiscard]] bool is_listed(SpanEnds ends) const;
  [[nodiscard]] bool would_be_large(SpanEnds ends, const Schema& schema) const;
  std::uint64_t remove_if(const std::function<bool(const DataRef&)>& is_spare, const Manifest& head,
                          const Deadline& deadline);

  StreamClient& client_;
  StreamReader& reader_ = client_.reader();
  fs::path folder_;
  std::uint64_t stream_ = 0;
  SpanList list_;
  Copy copy_;
  std::map<SpanEnds, int> failures_;
};

}  // namespace sparsesync
