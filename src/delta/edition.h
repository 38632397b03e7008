#pragma once

#include <optional>

#include "delta/survey.h"

namespace sparsesync {

// This rank's share of one set of weights, in the schema's dtypes, with the digests of all of it.
class Edition {
 public:
  virtual ~Edition() = default;

  [[nodiscard]] virtual Source& weights() = 0;
  [[nodiscard]] const Layout& layout() const { return *layout_; }
  [[nodiscard]] const Schema& schema() const { return survey_.schema; }
  [[nodiscard]] const TensorDigests& digests() const { return survey_.digests; }
  [[nodiscard]] Hash128 digest() const { return survey_.digest(); }
  void set_digests(TensorDigests digests) { survey_.digests = std::move(digests); }

 protected:
  // Once weights() has all its shards.
  void lay_out(Source& weights, Survey survey, Share share) {
    survey_ = std::move(survey);
    layout_.emplace(weights, survey_.schema, nullptr, share);
  }

 private:
  Survey survey_;
  std::optional<Layout> layout_;
};

// Some shards of a source, which must outlive every read, under the schema's names and dtypes.
class Portion final : public Source, public Resident {
 public:
  // Leaves out the replicas.
  Portion(const Source& source, const Schema& schema, std::span<const Part> parts);

  [[nodiscard]] const std::vector<ShardInfo>& shards() const override { return shards_; }
  Bytes read(std::size_t shard, const Box& box, Buffer& scratch) const override;
  [[nodiscard]] std::optional<Residence> residence(std::size_t shard) const override {
    return residence_of(source_, origins_[shard]);
  }
  [[nodiscard]] std::uint64_t window_cells() const override { return window_cells_of(source_); }

 private:
  const Source& source_;
  std::vector<ShardInfo> shards_;
  std::vector<std::size_t> origins_;
};

// An edition that copies nothing. It can be read only while the caller holds its weights still.
class LiveEdition final : public Edition {
 public:
  // `digests` may be set later.
  LiveEdition(const Source& source, const Expectation& expected, TensorDigests digests,
              Share share);

  [[nodiscard]] Source& weights() override { return portion_; }

 private:
  Portion portion_;
};

// The shards of an edition with a log's changes taken back. Both must outlive it.
class Undone final : public Source, public Resident {
 public:
  Undone(const Edition& live, const ChangeLog& log);

  [[nodiscard]] const std::vector<ShardInfo>& shards() const override { return live_.shards(); }
  Bytes read(std::size_t shard, const Box& box, Buffer& scratch) const override;
  [[nodiscard]] std::optional<Residence> residence(std::size_t shard) const override;
  [[nodiscard]] std::uint64_t window_cells() const override { return window_cells_of(live_); }

 private:
  const Source& live_;
  const ChangeLog& log_;
  std::vector<std::size_t> tensors_;
};

}  // namespace sparsesync
