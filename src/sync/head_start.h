#pragma once

#include "base/waiting.h"
#include "delta/preview.h"
#include "stream/lookahead.h"
#include "sync/stage.h"

namespace sparsesync {

// What a worker in step does while the next version is being published: it downloads the buckets
// and decodes them, so that little is left to do after the commit.
class HeadStart {
 public:
  // Waits for the right to read the weights. Null if they no longer hold the version.
  using Enter = std::function<std::unique_ptr<Turnstile::Turn>()>;

  HeadStart(Courier& courier, const Holding& held, const Deadline& deadline);

  // As await_version.
  void await(Seconds longest, Target& weights, const StageOptions& options, const Enter& enter,
             Work& work, const Deadline& patience);
  // Ends the looking ahead. Null if nothing was decoded.
  Preview* settle(const Deadline& deadline);

 private:
  void add_buckets(std::size_t count);

  Fetcher& fetcher_;
  std::shared_ptr<const Schema> schema_;
  std::optional<Preview> preview_;
  bool has_work_ = false;
  Lookahead lookahead_;
};

}  // namespace sparsesync
