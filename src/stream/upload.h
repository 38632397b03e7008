#pragma once

#include <string>
#include <vector>

#include "base/file.h"
#include "base/transfers.h"
#include "format/bucket.h"
#include "format/cut_sums.h"
#include "format/records.h"
#include "sparsesync/store.h"

namespace sparsesync {

// One writer's objects of one attempt, which go up beside the caller's work. They are removed
// again, as far as possible, unless they are kept. One thread at a time may call.
class Upload {
 public:
  // The timeout of `deadline` covers the whole upload.
  Upload(Store& store, const Attempt& attempt, const Deadline& deadline, int writer = 0);
  ~Upload();
  Upload(const Upload&) = delete;
  Upload& operator=(const Upload&) = delete;

  [[nodiscard]] std::uint64_t version() const { return attempt_.version; }

  // Buckets come in the order of the table. It never waits, and a failure is thrown by a later
  // call.
  void add_bucket(SharedBytes bucket);
  // For buckets that exist nowhere else: it waits for the store, so that few are held at once.
  [[nodiscard]] BucketSink sink(const Deadline& deadline);
  // Returns once the buckets so far are stored.
  void flush(const Deadline& deadline);
  // The leader's, after its buckets.
  MetaRef add_cuts(const CutSums& sums);
  // The leader's. Returns once every object is stored.
  DataRef finish(const Table& table, const Deadline& deadline);
  // To be set before a record that names the objects may come to exist.
  void set_kept(bool is_kept) { is_kept_ = is_kept; }

 private:
  void put(std::string key, SharedBytes content);

  Store& store_;
  Deadline clock_;
  Attempt attempt_;
  std::uint64_t writer_;
  std::vector<std::string> keys_;
  bool is_kept_ = false;
  Transfers transfers_;
};

MetaRef upload_schema(Store& store, const Schema& schema, const Deadline& deadline);
// Uploads the files that `list` does not have yet, and then the list with them in it.
MetaRef upload_side_files(Store& store, const SideFiles& files, FileList list,
                          const Deadline& deadline);

// Rewrites the index, and returns it.
Index write_index(Store& store, std::uint64_t newest, const Deadline& deadline);

}  // namespace sparsesync
