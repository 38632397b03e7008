#include "stream/head_finder.h"

#include <algorithm>

#include "base/bounds.h"
#include "base/fail.h"
#include "base/scope_exit.h"
#include "format/frame.h"
#include "stream/objects.h"

namespace sparsesync {
namespace {

// A store that stays behind for so long, and for so many looks in a row, has been restored from a
// backup.
constexpr Seconds kLongestLag{60};
constexpr int kMostLaggingLooks = 2;

ObjectReader::Request manifest_request(std::uint64_t version) {
  return {keys::numbered(keys::kManifests, version), limits::kRecordBytes};
}

}  // namespace

Index read_index(ObjectReader& objects, const Deadline& deadline) {
  const std::optional<Buffer> frame =
      objects.get(keys::kIndex, {0, limits::kRecordBytes}, deadline);
  try {
    return frame ? parse_index(*frame, describe_object(objects.store(), keys::kIndex)) : Index{};
  } catch (const CorruptError&) {
    return {};
  }
}

std::vector<ObjectReader::Request> requests_for_next(const Manifest& head) {
  return {manifest_request(head.version),
          manifest_request(head.version + 1),
          manifest_request(head.version + 2),
          {keys::table(expected_attempt(head)), limits::kTableBytes}};
}

ManifestPtr HeadFinder::find(std::optional<ObjectReader::Answers> expected,
                             const Deadline& deadline) {
  const bool expects_next = expected.has_value();
  objects_.set_answers(std::move(expected).value_or(ObjectReader::Answers()));
  const ScopeExit forgets([&] { objects_.forget_misses(); });
  if (head_) {
    std::vector requests = requests_for_next(*head_);
    if (!expects_next) requests.resize(2);
    objects_.ask_at_once(std::move(requests), deadline);
  }
  std::optional<Found> found = head_ ? probe(head_->version, deadline) : std::nullopt;
  const bool is_continuous = found && found->frame.size() == head_->frame_bytes &&
                             checksum_of(found->frame) == head_->checksum;
  if (!is_continuous) {
    objects_.forget_answers();
    found = probe_hint(1, deadline);
    if (!found) found = probe(0, deadline);
    if (!found) return nullptr;
  }
  ManifestPtr newest = parse(last_after(std::move(*found), is_continuous, deadline));
  if (!is_lagging(*newest, deadline.runtime().now())) head_ = std::move(newest);
  return head_;
}

std::optional<HeadFinder::Found> HeadFinder::probe(std::uint64_t version,
                                                   const Deadline& deadline) {
  if (version > kLastVersion) return std::nullopt;
  const ObjectReader::Request request = manifest_request(version);
  std::optional<Buffer> frame = objects_.get(request.key, {0, request.most_bytes}, deadline);
  if (!frame) return std::nullopt;
  return Found{version, std::move(*frame)};
}

// The version that the index names, unless that is below `least`.
std::optional<HeadFinder::Found> HeadFinder::probe_hint(std::uint64_t least,
                                                        const Deadline& deadline) {
  const std::uint64_t hint = read_index(objects_, deadline).newest;
  if (hint < least) return std::nullopt;
  objects_.ask_at_once({manifest_request(hint), manifest_request(hint + 1)}, deadline);
  return probe(hint, deadline);
}

// Steps of 1, 1, 2, 4 and so on, then bisection: a worker in step asks twice. One that finds two
// new versions first tries to jump to the index's.
HeadFinder::Found HeadFinder::last_after(Found found, bool may_use_hint, const Deadline& deadline) {
  const std::uint64_t first = found.version;
  std::optional<std::uint64_t> absent;
  while (absent != found.version + 1) {
    if (may_use_hint && found.version == first + 2 && !absent) {
      if (std::optional<Found> hinted = probe_hint(found.version + 1, deadline)) {
        return last_after(std::move(*hinted), false, deadline);
      }
    }
    const std::uint64_t step =
        absent ? (*absent - found.version) / 2 : std::max<std::uint64_t>(found.version - first, 1);
    if (std::optional<Found> next = probe(found.version + step, deadline)) {
      found = std::move(*next);
    } else {
      absent = found.version + step;
    }
  }
  return found;
}

ManifestPtr HeadFinder::parse(const Found& found) const {
  const std::string what = describe_object(objects_.store(), manifest_request(found.version).key);
  try {
    return std::make_shared<const Manifest>(parse_manifest(found.frame, found.version, what));
  } catch (const CorruptError& error) {
    fail<CorruptError>("{} It is the newest, so you may instead delete it and resume the trainer.",
                       error.what());
  }
}

// A replica that lags has an earlier part of the head's history. An earlier version from a later
// publisher is another history.
bool HeadFinder::is_lagging(const Manifest& newest, Seconds now) {
  if (lagging_looks_ == 0) lags_since_ = now;
  const bool is_behind = head_ && newest.stream == head_->stream && newest.version < head_->version;
  const bool lags = is_behind && newest.epoch <= head_->epoch &&
                    (now - lags_since_ < kLongestLag || lagging_looks_ < kMostLaggingLooks);
  lagging_looks_ = lags ? std::min(lagging_looks_ + 1, kMostLaggingLooks) : 0;
  return lags;
}

}  // namespace sparsesync
