#include "stream/download.h"

#include <set>
#include <utility>

#include "base/fail.h"
#include "stream/objects.h"

namespace sparsesync {
namespace {

bool starts_earlier(const BucketRef& a, const BucketRef& b) {
  return a.first_tensor < b.first_tensor;
}

}  // namespace

Download::Download(Fetcher& fetcher, const Deadline& deadline)
    : fetcher_(fetcher), deadline_(deadline) {}

std::shared_ptr<const Payloads> Download::add(const Manifest& manifest, const DataRef& data,
                                              RunFilter filter) {
  StreamReader& reader = fetcher_.reader();
  const std::shared_ptr<const Table> table = reader.table(manifest, data, deadline_);
  DeltaDownload& delta = deltas_.emplace_back(DeltaDownload{
      std::make_shared<Payloads>(reader.schema(manifest, deadline_), table), std::move(filter),
      std::is_sorted(table->buckets.begin(), table->buckets.end(), starts_earlier)});
  const std::vector<std::string> names = keys::buckets(data.attempt, *table);
  for (std::size_t i = 0; i < names.size(); ++i) {
    downloads_.push_back(
        {&delta,
         {data.attempt, names[i], describe_object(reader.store(), names[i]), table->buckets[i]}});
  }
  return delta.payloads;
}

// Each holds a bucket in memory.
std::size_t Download::most_lanes() const {
  constexpr std::uint64_t kMostBytesUnderWay = 128 * limits::kMiB;
  const Store& store = fetcher_.reader().store();
  std::uint64_t largest = 1;
  for (const BucketDownload& one : downloads_) largest = std::max(largest, one.bucket.ref.bytes);
  const auto allowed = static_cast<std::uint64_t>(store.parallel_small_reads());
  return std::max<std::uint64_t>(store.parallel_transfers(),
                                 std::min(allowed, kMostBytesUnderWay / largest));
}

// A tile needs a bucket of each delta and writer, so those go side by side. So do the few runs that
// a rank takes from each bucket.
std::size_t Download::first_lanes() const {
  std::set<std::pair<const DeltaDownload*, std::uint64_t>> writers;
  for (const BucketDownload& one : downloads_) {
    if (!one.delta->filter.boxes.empty()) return most_lanes();
    writers.emplace(one.delta, one.bucket.ref.writer);
  }
  const auto least = static_cast<std::size_t>(fetcher_.reader().store().parallel_transfers());
  return std::clamp(writers.size(), least, most_lanes());
}

void Download::start() {
  if (transfers_) return;
  transfers_.emplace(static_cast<int>(first_lanes()), deadline_);
  std::stable_sort(downloads_.begin(), downloads_.end(),
                   [](const BucketDownload& a, const BucketDownload& b) {
                     return starts_earlier(a.bucket.ref, b.bucket.ref);
                   });
  // A bucket that takes little more than a round trip shows that the link has room for more.
  const Seconds quick = 2 * fetcher_.reader().round_trip();
  const std::size_t most = most_lanes();
  for (BucketDownload& one : downloads_) {
    transfers_->add([this, &one, &lanes = *transfers_, quick, most](const Deadline& deadline) {
      const Seconds start = deadline.runtime().now();
      one.runs =
          fetcher_.fetch(one.bucket, *one.delta->payloads->schema(), one.delta->filter, deadline);
      if (!one.runs.empty() && deadline.runtime().now() - start < quick) lanes.widen(most);
    });
  }
}

TilePlace Download::await_more() {
  start();
  const std::exception_ptr damage = catch_damage([&] {
    if (first_packed_ < downloads_.size()) unpack_next();
    while (first_packed_ < transfers_->done_in_a_row()) unpack_next();
  });
  for (const DeltaDownload& delta : deltas_) delta.payloads->sort();
  return damage ? kAfterLastTile : first_incomplete();
}

// A large tensor fills many buckets, and its first tiles need not wait for the last.
TilePlace Download::first_incomplete() const {
  TilePlace first = kAfterLastTile;
  for (std::size_t i = first_packed_; i < downloads_.size(); ++i) {
    const std::size_t tensor = downloads_[i].bucket.ref.first_tensor;
    if (tensor > first.tensor) break;
    const DeltaDownload& delta = *downloads_[i].delta;
    first =
        std::min(first, {tensor, delta.is_in_order ? delta.payloads->tiles_reached(tensor) : 0});
  }
  return first;
}

void Download::finish() {
  start();
  while (first_packed_ < downloads_.size()) {
    deadline_.report("downloading",
                     static_cast<double>(first_packed_) / static_cast<double>(downloads_.size()));
    unpack_next();
  }
  for (const DeltaDownload& delta : deltas_) delta.payloads->sort();
}

void Download::unpack_next() {
  BucketDownload& one = downloads_[first_packed_++];
  transfers_->wait(first_packed_, deadline_, "downloading");
  for (const auto& [run, bytes] : std::exchange(one.runs, {})) {
    one.delta->payloads->add_run(run, bytes, one.bucket.what);
  }
}

std::shared_ptr<const Payloads> download(Fetcher& fetcher, const Manifest& manifest,
                                         const DataRef& data, RunFilter filter,
                                         const Deadline& deadline) {
  Download whole(fetcher, deadline);
  std::shared_ptr<const Payloads> payloads = whole.add(manifest, data, std::move(filter));
  whole.finish();
  return payloads;
}

}  // namespace sparsesync
