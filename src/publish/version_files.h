#pragma once

#include <functional>

#include "publish/fitter.h"

namespace sparsesync {

// Whatever decides the side files of a version.
struct VersionFacts {
  const Source& weights;           // As the caller gave them.
  const Schema& schema;            // As they are sent.
  const Schema* before = nullptr;  // The tip's, if there is one.
  bool is_full = false;
  const QuantizationPlan* plan = nullptr;  // If they are quantized here.
  bool is_first_publish = false;           // Of this publisher.
};

// The side files of a folder, with advice on what else it has.
SideFiles read_folder_files(const fs::path& folder, Advice& advice);

// Completes the files that the caller gave, so that a mirror loads as the weights do. `read_tips`
// gives those of the stream's newest version, and is called only where those may need to change.
void complete_files(SideFiles& files, const VersionFacts& version,
                    const std::function<SideFiles()>& read_tips, Advice& advice);

}  // namespace sparsesync
