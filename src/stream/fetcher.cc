#include "stream/fetcher.h"

#include "sparsesync/error.h"
#include "stream/keys.h"

namespace sparsesync {
namespace {

// Skipping fewer bytes than this does not pay for another request.
constexpr std::uint64_t kRequestBytes = 32 * limits::kKiB;

}  // namespace

Fetcher::Fetcher(StreamReader& reader, std::optional<fs::path> spool_folder)
    : reader_(reader), spool_folder_(std::move(spool_folder)), spool_(spool_folder_) {}

std::shared_ptr<const Payloads> Fetcher::fetch(const Manifest& manifest, const PayloadRef& payload,
                                               const std::vector<bool>& unwanted,
                                               const Deadline& deadline) {
  const std::shared_ptr<const Table> table = reader_.table(manifest, payload, deadline);
  auto payloads = std::make_shared<Payloads>(reader_.schema(manifest, deadline), table);
  const std::vector<std::string> bucket_keys = keys::buckets(payload.attempt, *table);
  for (std::size_t i = 0; i < bucket_keys.size(); ++i) {
    deadline.report("downloading",
                    static_cast<double>(i) / static_cast<double>(bucket_keys.size()));
    const Bucket bucket{payload.attempt, bucket_keys[i],
                        keys::describe(reader_.store(), bucket_keys[i]), table->buckets[i]};
    std::uint64_t skipped = 0;
    for (std::uint64_t tensor = bucket.ref.first_tensor;
         tensor <= bucket.ref.last_tensor && !unwanted.empty(); ++tensor) {
      skipped += unwanted[tensor] ? 1 : 0;
    }
    if (skipped > bucket.ref.last_tensor - bucket.ref.first_tensor) continue;
    try {
      if (skipped == 0 || bucket.ref.bytes <= kRequestBytes || has_whole(bucket)) {
        add_whole(bucket, *payloads, deadline);
      } else {
        add_wanted(bucket, unwanted, *payloads, deadline);
      }
    } catch (const CorruptError&) {
      kept_[bucket.attempt].erase(bucket.key);
      throw;
    }
  }
  payloads->sort();
  return payloads;
}

void Fetcher::add_whole(const Bucket& bucket, Payloads& payloads, const Deadline& deadline) {
  payloads.add_bucket(get(bucket, {0, bucket.ref.bytes}, deadline), bucket.ref, bucket.what);
}

void Fetcher::add_wanted(const Bucket& bucket, const std::vector<bool>& unwanted,
                         Payloads& payloads, const Deadline& deadline) {
  std::vector<Run> runs =
      parse_directory(get(bucket, {0, bucket.ref.directory_bytes}, deadline).bytes, bucket.ref,
                      *payloads.schema(), bucket.what)
          .runs;
  std::erase_if(runs, [&](const Run& run) { return unwanted[run.tensor] || run.bytes == 0; });
  for (auto first = runs.begin(); first != runs.end();) {
    auto last = first;
    while (last + 1 != runs.end() && last[1].offset - last->offset - last->bytes < kRequestBytes) {
      ++last;
    }
    const std::uint64_t offset = first->offset;
    const SharedBytes range = get(bucket, {offset, last->offset + last->bytes - offset}, deadline);
    for (; first <= last; ++first) {
      payloads.add_run(*first,
                       {range.bytes.subspan(first->offset - offset, first->bytes), range.owner},
                       bucket.what);
    }
  }
}

SharedBytes Fetcher::get(const Bucket& bucket, ByteRange range, const Deadline& deadline) {
  Pieces& pieces = kept_[bucket.attempt][bucket.key];
  const std::pair key(range.offset, range.length);
  if (const auto found = pieces.find(key); found != pieces.end()) return found->second;
  return pieces[key] = spool_.keep(reader_.get(bucket.key, range, deadline));
}

bool Fetcher::has_whole(const Bucket& bucket) {
  return kept_[bucket.attempt][bucket.key].contains({0, bucket.ref.bytes});
}

void Fetcher::keep_only(const std::set<Attempt>& attempts) {
  std::erase_if(kept_, [&](const auto& entry) { return !attempts.contains(entry.first); });
  if (kept_.empty()) spool_ = Spool(spool_folder_);
}

}  // namespace sparsesync
