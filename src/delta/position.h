#pragma once

#include "delta/live_weights.h"
#include "format/records.h"

namespace sparsesync {

// The version that some weights held when they were last verified.
struct Position {
  ManifestPtr manifest;
  std::shared_ptr<const Schema> schema;
  TensorDigests digests;
  TensorDigests partial_digests;  // Only of weights that have such. See LiveOptions.

  [[nodiscard]] bool is_at(const Manifest& version) const {
    return manifest->checksum == version.checksum;
  }
  // What measuring the weights gives, as long as they hold the version.
  [[nodiscard]] const TensorDigests& measured_digests() const {
    return partial_digests.empty() ? digests : partial_digests;
  }

  // The tensors that do not hold the version. A full version may have given `live` another schema.
  [[nodiscard]] std::vector<std::string> differing(const LiveWeights& live,
                                                   const TensorDigests& measured) const {
    std::vector<std::string> names;
    for (const std::size_t tensor : live.followed()) {
      const std::string& name = (*live.schema())[tensor].name;
      const auto then = live.schema() == schema ? tensor : schema->find(name);
      if (!then || measured[tensor] != measured_digests()[*then]) names.push_back(name);
    }
    return names;
  }

  // Whether the digests are likely to lead to `target`, which saves measuring the weights first.
  [[nodiscard]] bool leads_to(const Manifest& target) const {
    return manifest->schema == target.schema && manifest->stream == target.stream &&
           manifest->version <= target.version;
  }
};

}  // namespace sparsesync
