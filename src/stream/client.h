#pragma once

#include <memory>
#include <optional>

#include "delta/chain_source.h"
#include "stream/download.h"
#include "stream/stored_history.h"

namespace sparsesync {

struct FetchResult {
  Chain chain;
  // A version at which every requested tensor equals the live one, if the plan came upon one.
  std::optional<std::uint64_t> live_version;
  std::unique_ptr<Download> under_way;  // Fills the chain of a pipelined request.
};

// Null without a path.
inline std::shared_ptr<const Source> open_base(const std::optional<fs::path>& path) {
  const std::shared_ptr<Source> base = path ? open_checkpoint(*path) : nullptr;
  if (base) choose_all_names(*base);
  return base;
}

// Reads a stream: it plans and fetches what leads to a version, around objects that are lost or
// damaged.
class StreamClient {
 public:
  StreamClient(std::shared_ptr<Store> store, std::shared_ptr<const Source> base,
               std::optional<fs::path> spool_folder);
  StreamClient(const StreamClient&) = delete;
  StreamClient& operator=(const StreamClient&) = delete;

  [[nodiscard]] StreamReader& reader() { return reader_; }
  [[nodiscard]] Fetcher& fetcher() { return fetcher_; }
  [[nodiscard]] bool has_base() const { return base_ != nullptr; }

  // Where there is no way, it throws why: NotFoundError, CorruptError, or MismatchError if the
  // stream starts from a base that is not at hand.
  FetchResult fetch(const FetchRequest& request, CallContext& context);
  // The whole of a version, from the base or an anchor.
  Chain fetch_all(ManifestPtr target, CallContext& context);

  // Drops the downloads, and the records of every other version.
  void forget_all_but(std::uint64_t version);

 private:
  bool download_plan(const Plan& plan, const FetchRequest& request, StoredHistory& history,
                     FetchResult& result, const Deadline& deadline);

  StreamReader reader_;
  Fetcher fetcher_;
  std::shared_ptr<const Source> base_;
};

}  // namespace sparsesync
