#include "stream/fetcher.h"

#include "format/frame.h"
#include "sparsesync/error.h"

namespace sparsesync {
namespace {

// Skipping fewer bytes than this does not pay for another request.
constexpr std::uint64_t kRequestBytes = 32 * limits::kKiB;
// What one rank does not skip, every rank of its worker downloads.
constexpr std::uint64_t kSharedBucketBytes = 4 * limits::kKiB;

}  // namespace

bool RunFilter::wants(const Run& run) const {
  if (run.bytes == 0 || (!is_unwanted.empty() && is_unwanted[run.tensor])) return false;
  const auto wanted = boxes.find(run.tensor);
  return !run.box || wanted == boxes.end() ||
         std::ranges::any_of(wanted->second,
                             [&](const Box& box) { return intersect(box, *run.box).has_value(); });
}

Fetcher::Fetcher(StreamReader& reader, std::optional<fs::path> spool_folder)
    : reader_(reader),
      spool_folder_(std::move(spool_folder)),
      spool_(spool_folder_),
      early_{Attempt(), Spool(spool_folder_)} {}

Fetcher::Runs Fetcher::fetch(const Bucket& bucket, const Schema& schema, const RunFilter& filter,
                             const Deadline& deadline) {
  std::uint64_t skipped = 0;
  for (std::uint64_t tensor = bucket.ref.first_tensor;
       tensor <= bucket.ref.last_tensor && !filter.is_unwanted.empty(); ++tensor) {
    skipped += filter.is_unwanted[tensor] ? 1 : 0;
  }
  if (skipped > bucket.ref.last_tensor - bucket.ref.first_tensor) return {};
  const auto boxed = filter.boxes.lower_bound(bucket.ref.first_tensor);
  const bool wants_all =
      skipped == 0 && (boxed == filter.boxes.end() || boxed->first > bucket.ref.last_tensor);
  const std::uint64_t least_bytes = filter.boxes.empty() ? kRequestBytes : kSharedBucketBytes;
  try {
    if (wants_all || filter.takes_whole_buckets || bucket.ref.bytes <= least_bytes ||
        find(bucket, {0, bucket.ref.bytes})) {
      return fetch_whole(bucket, schema, deadline);
    }
    return fetch_wanted(bucket, schema, filter, deadline);
  } catch (const CorruptError&) {
    const std::lock_guard lock(mutex_);
    kept_[bucket.attempt].erase(bucket.key);
    throw;
  }
}

Fetcher::Runs Fetcher::fetch_whole(const Bucket& bucket, const Schema& schema,
                                   const Deadline& deadline) {
  const SharedBytes whole = get(bucket, {0, bucket.ref.bytes}, deadline);
  Runs found;
  for (const Run& run : parse_bucket(whole.bytes, bucket.ref, schema, bucket.what).runs) {
    found.push_back({run, {whole.bytes.subspan(run.offset, run.bytes), whole.owner}});
  }
  return found;
}

Fetcher::Runs Fetcher::fetch_wanted(const Bucket& bucket, const Schema& schema,
                                    const RunFilter& filter, const Deadline& deadline) {
  const SharedBytes directory = get(bucket, {0, bucket.ref.directory_bytes}, deadline);
  std::vector<Run> runs = parse_directory(directory.bytes, bucket.ref, schema, bucket.what).runs;
  std::erase_if(runs, [&](const Run& run) { return !filter.wants(run); });
  // The gaps between a rank's runs are the other ranks', which together are most of the bucket.
  const std::uint64_t gap_bytes =
      filter.boxes.empty() ? kRequestBytes : std::min(kRequestBytes, bucket.ref.bytes / 32);
  Runs found;
  for (auto first = runs.begin(); first != runs.end();) {
    auto last = first;
    while (last + 1 != runs.end() && last[1].offset - last->offset - last->bytes < gap_bytes) {
      ++last;
    }
    const std::uint64_t offset = first->offset;
    const SharedBytes range = get(bucket, {offset, last->offset + last->bytes - offset}, deadline);
    for (; first <= last; ++first) {
      found.push_back(
          {*first, {range.bytes.subspan(first->offset - offset, first->bytes), range.owner}});
    }
  }
  return found;
}

SharedBytes Fetcher::get(const Bucket& bucket, ByteRange range, const Deadline& deadline) {
  if (std::optional<SharedBytes> kept = find(bucket, range)) return *kept;
  Buffer bytes = reader_.get(bucket.key, range, deadline);
  const std::lock_guard lock(mutex_);
  return kept_[bucket.attempt][bucket.key][{range.offset, range.length}] =
             spool_.keep(std::move(bytes));
}

std::optional<SharedBytes> Fetcher::find(const Bucket& bucket, ByteRange range) {
  const std::lock_guard lock(mutex_);
  Pieces& pieces = kept_[bucket.attempt][bucket.key];
  if (const auto early = early_.buckets.extract(bucket.key)) {
    reader_.count_download(early.mapped().bytes.size());
    pieces[{0, early.mapped().bytes.size()}] = early.mapped();
  }
  const auto found = pieces.find({range.offset, range.length});
  return found == pieces.end() ? std::nullopt : std::optional(found->second);
}

bool Fetcher::fetch_early(const Attempt& attempt, const std::string& key,
                          const Deadline& deadline) {
  if (find_early(key)) return true;
  std::optional<Buffer> bytes = reader_.store().get(key, {0, limits::kBucketBytes}, deadline);
  if (!bytes) return false;
  if (count_sound_frames(*bytes) != kFramesInBucket) fail_damaged(key, "it is not whole");
  const std::lock_guard lock(mutex_);
  if (early_.attempt != attempt) early_ = {attempt, Spool(spool_folder_)};
  early_.buckets[key] = early_.spool.keep(std::move(*bytes));
  return true;
}

std::optional<SharedBytes> Fetcher::find_early(const std::string& key) {
  const std::lock_guard lock(mutex_);
  const auto found = early_.buckets.find(key);
  return found == early_.buckets.end() ? std::nullopt : std::optional(found->second);
}

void Fetcher::forget_early_up_to(std::uint64_t version) {
  const std::lock_guard lock(mutex_);
  if (early_.attempt.version <= version) early_ = {Attempt(), Spool(spool_folder_)};
}

void Fetcher::keep_only(const std::set<Attempt>& attempts) {
  const std::lock_guard lock(mutex_);
  std::erase_if(kept_, [&](const auto& entry) { return !attempts.contains(entry.first); });
  if (kept_.empty()) spool_ = Spool(spool_folder_);
}

}  // namespace sparsesync
