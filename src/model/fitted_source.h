#pragma once

#include <map>
#include <set>
#include <string>

#include "backend/shard_views.h"
#include "delta/part_sums.h"
#include "model/names.h"

namespace sparsesync {

// What is done with a tensor that the schema lacks.
enum class Additions : std::uint8_t {
  kRefused,   // It is passed on, for the caller to refuse.
  kAccepted,  // It is passed on, for a full version.
  kLeftOut,
  kLeftOutIfIdle,  // It is left out if no inference reads it, and otherwise refused.
};

struct FitOptions {
  const Schema& schema;
  Source& base;  // Supplies what the weights lack.
  Additions additions = Additions::kRefused;
  bool may_be_tied = true;            // The base's config does not deny it.
  bool accepts_other_floats = false;  // Beside additions, for a full version.
  // The only tensors that the base may supply, or null for any. One that has been given before must
  // not go back to the base's values.
  const std::set<std::string>* keepable = nullptr;
  bool is_full =
      false;  // The caller asked for a full version, so shapes and dtypes stay as they are.
  // In a group: one whole shard for each tensor that any rank holds.
  const std::vector<ShardInfo>* tensors = nullptr;
  std::size_t rank = 0;
  std::size_t ranks = 1;
};

// How some weights were found to differ from a schema, by the schema's names where it has them.
struct Fit {
  std::set<std::string> kept;       // They have the base's values.
  std::set<std::string> shortened;  // So have their last rows.
  std::set<std::string> tied;       // They have the values of another tensor.
  std::set<std::string> added;
  std::set<std::string> padded;  // One side has more rows.
  std::set<std::string> widened;
  std::set<std::string> unlike;  // Their floats could be cast only by rounding.
  std::string prefix;            // That only one side has.
  bool is_renamed = false;
  bool needs_full_version = false;

  // All that has any values of the base.
  [[nodiscard]] std::set<std::string> from_base() const;
  [[nodiscard]] std::vector<std::string> advice(std::string_view base,
                                                std::string_view weights) const;
};

// Weights as the tensors of a schema that a base set, where they differ from it only as a model
// that was loaded from the base does. Any other difference is left for the caller to find. The
// weights, the context and what the options refer to must outlive it.
class FittedSource final : public Viewing<Source> {
 public:
  FittedSource(Source& weights, FitOptions options, CallContext& context);

  [[nodiscard]] const Source& weights() const { return weights_; }
  [[nodiscard]] const Fit& fit() const { return fit_; }
  // What is to be read: this, or the weights themselves if they fit as they are.
  [[nodiscard]] Source& source() { return is_needless_ ? weights_ : *this; }

  // Gathered copies of tied tensors are left out. These are their schema, and this rank's sums.
  [[nodiscard]] Schema copies() const;
  [[nodiscard]] std::vector<PartSum> sums_of_copies() const;
  // Throws MismatchError unless each has the digest of a tensor that it could be tied to.
  void require_true_copies(const TensorDigests& of_copies, const Schema& schema,
                           const TensorDigests& digests) const;
  // The same for whole weights that can be read again, where no digests are at hand.
  void require_true_copies();

  bool advance() override;
  [[nodiscard]] bool is_one_pass() const override { return weights_.is_one_pass(); }

 private:
  // With neither member set, the tensor is passed on as it is.
  struct Fate {
    std::optional<std::size_t> tensor;  // In the schema.
    bool is_left_out = false;
  };

  void fit_batch();
  void decide(const std::vector<ShardInfo>& tensors);
  Fate fate_of_unknown(const ShardInfo& tensor);
  void add_view(std::size_t shard, const TensorSpec& tensor, std::string name);
  void sum_copy(std::size_t shard, const TensorSpec& copy);
  void add_missing();
  [[nodiscard]] bool base_supplies(const TensorSpec& tensor) const;
  [[nodiscard]] bool may_keep(const TensorSpec& tensor) const;
  bool add_as_tied(const TensorSpec& tensor);
  void add_from_base(const TensorSpec& tensor, std::int64_t first_row);

  Source& weights_;
  const FitOptions options_;
  CallContext& context_;
  NameBridge bridge_{options_.schema};
  std::map<std::string, std::size_t> base_shards_;
  std::map<std::string, Fate> fates_;       // By the weights' names.
  std::map<std::size_t, ShardInfo> given_;  // By the schema's tensors.
  std::map<std::string, TensorSpec> copies_;
  std::vector<std::pair<std::string, PartSum>> copy_sums_;
  Fit fit_;
  bool is_needless_ = false;
  bool has_other_shapes_ = false;
  bool has_ended_ = false;
};

}  // namespace sparsesync
