#pragma once

#include <cstdint>
#include <deque>
#include <memory>
#include <span>
#include <string>
#include <vector>

#include "base/file.h"
#include "format/bucket.h"

namespace sparsesync {

struct Payload {
  std::size_t tensor = 0;
  std::uint64_t tile = 0;
  const Box* shard = nullptr;  // Null for the whole tensor.
  Bytes bytes;
};

// A delta's chunks, still encoded, indexed by tensor and tile. It may lack some tensors.
class Payloads {
 public:
  Payloads(std::shared_ptr<const Schema> schema, std::shared_ptr<const Table> table);
  Payloads(const Payloads&) = delete;
  Payloads& operator=(const Payloads&) = delete;

  void add_bucket(const SharedBytes& bucket, const BucketRef& ref, std::string_view what);
  void add_run(const Run& run, const SharedBytes& bytes, std::string_view what);
  // Comes between an addition and a lookup.
  void sort();
  // How many tiles the last run has covered, if that is of the whole of this tensor.
  [[nodiscard]] std::uint64_t tiles_reached(std::size_t tensor) const;

  [[nodiscard]] const std::shared_ptr<const Schema>& schema() const { return schema_; }
  [[nodiscard]] const Table& table() const { return *table_; }
  [[nodiscard]] std::span<const Payload> all() const { return payloads_; }
  [[nodiscard]] std::span<const Payload> at(std::size_t tensor, std::uint64_t tile) const;
  [[nodiscard]] std::uint64_t changed(std::size_t tensor) const;

 private:
  std::shared_ptr<const Schema> schema_;
  std::shared_ptr<const Table> table_;
  std::vector<Payload> payloads_;
  std::deque<Box> shards_;
  std::vector<std::pair<std::size_t, std::uint64_t>> changed_;  // For each run.
  std::size_t sorted_payloads_ = 0;
  std::size_t sorted_changed_ = 0;
  std::vector<std::shared_ptr<const void>> owners_;
};

}  // namespace sparsesync
