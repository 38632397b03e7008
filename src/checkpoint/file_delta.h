#pragma once

#include <vector>

#include "base/file.h"
#include "base/spool.h"
#include "delta/delta_file.h"

// diff and apply from files to files. A failure leaves the output as it was.
namespace sparsesync {

struct FileDelta : DeltaSummary {
  std::vector<std::string> advice;
};

// The new checkpoint may be the old one as save_pretrained writes it.
FileDelta diff_files(const fs::path& old_path, const fs::path& new_path, const fs::path& out,
                     const DiffOptions& options);

std::shared_ptr<const Payloads> read_delta_file(const fs::path& path, Spool& spool);

// The output keeps the base's split, headers and side files, unless its name asks for one file.
// It may be the base itself. Returns its digest.
Hash128 apply_files(const fs::path& base, const std::vector<fs::path>& deltas, const fs::path& out,
                    const ApplyOptions& options);

}  // namespace sparsesync
