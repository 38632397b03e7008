#include "sync/head_start.h"

#include "sparsesync/error.h"
#include "stream/keys.h"

namespace sparsesync {

HeadStart::HeadStart(Courier& courier, const Holding& held, const Deadline& deadline)
    : fetcher_(courier.fetcher()),
      schema_(held.schema),
      preview_(std::in_place, held.schema),
      lookahead_(courier.reader().store(), *held.manifest,
                 std::bind_front(&Fetcher::fetch_early, &fetcher_), deadline) {}

void HeadStart::await(Seconds longest, Target& weights, const StageOptions& options,
                      const Enter& enter, Work& work, const Deadline& patience) {
  // Neither outlasts this wait: other threads need their turn, and the weights may move.
  std::unique_ptr<Turnstile::Turn> turn;
  std::unique_ptr<Staged> staged;
  const auto decode = [&](std::size_t buckets) {
    while (preview_->buckets() < buckets) {
      const std::string key = keys::bucket(lookahead_.attempt(), 0, preview_->buckets());
      const std::optional<SharedBytes> bucket = fetcher_.find_early(key);
      if (!bucket) throw NotFoundError("another thread has moved on");
      preview_->add_bucket(*bucket);
    }
    if (!staged) {
      turn = enter();
      if (turn) staged = make_staged(weights, schema_, options);
      if (!staged || !preview_->suits(*staged)) throw MismatchError("the weights have changed");
    }
    return preview_->decode_some(*staged, work);
  };
  const auto meanwhile = [&](std::size_t buckets) {
    try {
      return preview_ && decode(buckets);
    } catch (const Error&) {
      // If it matters, the replay meets it again and reports it.
      preview_.reset();
      return false;
    }
  };
  lookahead_.await(longest, meanwhile, patience);
}

Preview* HeadStart::settle(const Deadline& deadline) {
  lookahead_.settle(deadline);
  return preview_ ? &*preview_ : nullptr;
}

}  // namespace sparsesync
