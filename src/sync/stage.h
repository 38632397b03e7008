#pragma once

#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "delta/part_sums.h"
#include "delta/preview.h"
#include "stream/courier.h"

// Takes weights, whatever they hold, to a verified update. Subscribers and mirrors share it.
// Calls that take a Work are collective.
namespace sparsesync {

// What some weights held when they were last verified.
struct Holding {
  ManifestPtr manifest;
  std::shared_ptr<const Schema> schema;
  TensorDigests digests;
  std::vector<PartSum> parts;  // Of an engine, which may hold parts of tensors by itself.
};

struct StageOptions {
  const std::vector<std::string>* only = nullptr;
  std::optional<std::uint64_t> patch_bytes;
  std::optional<Holding> believed;
  // Called as soon as the weights are found not to hold that, even if no repair follows.
  std::function<void()> on_disproved;
  bool is_retry = false;
  Preview* preview = nullptr;  // Of these weights, with nothing committed since.
  Share share = Share::kWhole;
  // For ranks that split tensors: holds a whole copy of the version still while it is visited.
  using VisitCopy = std::function<void(std::shared_ptr<const Source>)>;
  std::function<void(const ManifestPtr&, const VisitCopy&)> with_copy;
};

struct StagedVersion {
  Holding result;
  std::unique_ptr<Staged> staged;
  std::vector<std::string> changed_tensors;
  std::optional<Holding> live;  // If the weights were measured to be a version.
  bool reads_copy = false;
  // An engine's own load from the mirror, which follows the patch. It may add to the result.
  std::function<void(Holding&)> load;
};

// All of them if `only` is null.
std::vector<std::size_t> followed_tensors(const Schema& schema,
                                          const std::vector<std::string>* only,
                                          const Source& weights);

// Looks the weights up again, and returns an update of them that is still empty.
std::unique_ptr<Staged> make_staged(Target& weights, const std::shared_ptr<const Schema>& schema,
                                    const StageOptions& options);

StagedVersion stage_version(Courier& courier, const ManifestPtr& target, Target& weights,
                            const StageOptions& options, Work& work);

// Only checks what the weights are believed to hold, which needs no store.
void check_holding(Target& weights, const StageOptions& options, Work& work);

}  // namespace sparsesync
