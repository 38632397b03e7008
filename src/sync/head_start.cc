#include "sync/head_start.h"

#include <utility>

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
  // It is good only until another call has had a turn, in which the weights may have moved.
  std::unique_ptr<Staged> staged;
  std::uint64_t last_turn = 0;
  const auto decode_some = [&] {
    const std::unique_ptr<Turnstile::Turn> turn = enter();
    if (!turn) throw MismatchError("the weights have moved on");
    if (std::exchange(last_turn, turn->number()) + 1 != turn->number() || !staged) {
      staged = make_staged(weights, schema_, options);
      if (!preview_->suits(*staged)) throw MismatchError("the weights have changed shape");
    }
    return preview_->decode_some(*staged, work);
  };
  const auto meanwhile = [&](std::size_t buckets) {
    try {
      if (preview_) add_buckets(buckets);
      return has_work_ = preview_ && has_work_ && decode_some();
    } catch (const Error&) {
      // If it matters, the replay meets it again and reports it.
      preview_.reset();
      return false;
    }
  };
  lookahead_.await(longest, meanwhile, patience);
}

void HeadStart::add_buckets(std::size_t count) {
  while (preview_->buckets() < count) {
    const std::string key = keys::bucket(lookahead_.attempt(), 0, preview_->buckets());
    const std::optional<SharedBytes> bucket = fetcher_.find_early(key);
    if (!bucket) throw NotFoundError("another thread has used the buckets");
    preview_->add_bucket(*bucket);
    has_work_ = true;
  }
}

Preview* HeadStart::settle(const Deadline& deadline) {
  lookahead_.settle(deadline);
  return preview_ ? &*preview_ : nullptr;
}

}  // namespace sparsesync
