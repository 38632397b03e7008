#pragma once

#include <string>
#include <vector>

#include "checkpoint/side_files.h"
#include "delta/table.h"
#include "sparsesync/store.h"
#include "stream/records.h"

namespace sparsesync {

// One attempt's objects. They are removed again, as far as possible, unless they are kept.
class Upload {
 public:
  Upload(Store& store, std::uint64_t version, bool is_side_anchor, Deadline deadline);
  ~Upload();
  Upload(const Upload&) = delete;
  Upload& operator=(const Upload&) = delete;

  // Each writer's buckets come in the order of the table.
  void add_bucket(Bytes bucket, std::uint64_t writer = 0);
  PayloadRef add_table(const Table& table);
  // To be set before a record that names the objects may come to exist.
  void set_kept(bool is_kept) { is_kept_ = is_kept; }

 private:
  void put(std::string key, Bytes content);

  Store& store_;
  Deadline deadline_;
  Attempt attempt_;
  std::map<std::uint64_t, std::uint64_t> counts_;
  std::vector<std::string> keys_;
  std::uint64_t bytes_ = 0;
  bool is_kept_ = false;
};

MetaRef upload_schema(Store& store, const Schema& schema, const Deadline& deadline);
// Uploads the files that `list` does not have yet, and then the list with them in it.
MetaRef upload_side_files(Store& store, const SideFiles& files, FileList list,
                          const Deadline& deadline);

// Rewrites the index, and returns it.
Index write_index(Store& store, std::uint64_t newest, const Deadline& deadline);

}  // namespace sparsesync
