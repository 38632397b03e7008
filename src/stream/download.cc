#include "stream/download.h"

#include <utility>

#include "stream/keys.h"

namespace sparsesync {
namespace {

bool starts_earlier(const BucketRef& a, const BucketRef& b) {
  return a.first_tensor < b.first_tensor;
}

}  // namespace

Download::Download(Fetcher& fetcher, const Deadline& deadline)
    : fetcher_(fetcher),
      deadline_(deadline),
      transfers_(fetcher.reader().store().parallel_transfers(), deadline) {}

std::shared_ptr<const Payloads> Download::add(const Manifest& manifest, const PayloadRef& payload,
                                              std::vector<bool> unwanted) {
  StreamReader& reader = fetcher_.reader();
  const std::shared_ptr<const Table> table = reader.table(manifest, payload, deadline_);
  Cargo& cargo = cargoes_.emplace_back(Cargo{
      std::make_shared<Payloads>(reader.schema(manifest, deadline_), table), std::move(unwanted),
      std::is_sorted(table->buckets.begin(), table->buckets.end(), starts_earlier)});
  const std::vector<std::string> names = keys::buckets(payload.attempt, *table);
  for (std::size_t i = 0; i < names.size(); ++i) {
    parcels_.push_back(
        {&cargo,
         {payload.attempt, names[i], keys::describe(reader.store(), names[i]), table->buckets[i]}});
  }
  return cargo.payloads;
}

void Download::start() {
  if (std::exchange(has_started_, true)) return;
  std::stable_sort(parcels_.begin(), parcels_.end(), [](const Parcel& a, const Parcel& b) {
    return starts_earlier(a.bucket.ref, b.bucket.ref);
  });
  for (Parcel& parcel : parcels_) {
    transfers_.add([this, &parcel](const Deadline& deadline) {
      parcel.runs = fetcher_.fetch(parcel.bucket, *parcel.cargo->payloads->schema(),
                                   parcel.cargo->unwanted, deadline);
    });
  }
}

void Download::await(std::size_t tensor, std::uint64_t tile) {
  start();
  while (first_packed_ < parcels_.size() && parcels_[first_packed_].is_unpacked) ++first_packed_;
  for (std::size_t i = first_packed_;
       i < parcels_.size() && parcels_[i].bucket.ref.first_tensor <= tensor; ++i) {
    const Cargo& cargo = *parcels_[i].cargo;
    // A large tensor fills many buckets, and its first tiles need not wait for the last.
    if (!cargo.is_in_order || !cargo.payloads->has_reached(tensor, tile)) unpack(i);
  }
  for (const Cargo& cargo : cargoes_) cargo.payloads->sort();
}

void Download::finish() {
  start();
  for (std::size_t i = first_packed_; i < parcels_.size(); ++i) {
    deadline_.report("downloading", static_cast<double>(i) / static_cast<double>(parcels_.size()));
    unpack(i);
  }
  for (const Cargo& cargo : cargoes_) cargo.payloads->sort();
}

void Download::unpack(std::size_t index) {
  Parcel& parcel = parcels_[index];
  if (std::exchange(parcel.is_unpacked, true)) return;
  transfers_.wait(index + 1, deadline_, "downloading");
  for (const auto& [run, bytes] : std::exchange(parcel.runs, {})) {
    parcel.cargo->payloads->add_run(run, bytes, parcel.bucket.what);
  }
}

std::shared_ptr<const Payloads> download(Fetcher& fetcher, const Manifest& manifest,
                                         const PayloadRef& payload, std::vector<bool> unwanted,
                                         const Deadline& deadline) {
  Download whole(fetcher, deadline);
  std::shared_ptr<const Payloads> payloads = whole.add(manifest, payload, std::move(unwanted));
  whole.finish();
  return payloads;
}

}  // namespace sparsesync
