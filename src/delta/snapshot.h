#pragma once

#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <string>
#include <vector>

#include "base/file.h"
#include "base/spool.h"
#include "codec/changes.h"
#include "delta/edition.h"
#include "tensor/arrays.h"

namespace sparsesync {

// What takes a snapshot back over one delta.
struct UndoLog {
  explicit UndoLog(std::optional<fs::path> folder) : spool(std::move(folder)) {}

  std::mutex mutex;
  Spool spool;
  std::vector<SharedBytes> records;
};

// A private copy of weights, in memory or in mapped, nameless files.
class Snapshot final : public Edition, public Sink {
 public:
  // Collective. Reads `source` once. A lone rank keeps whole tensors, so that its shards may be cut
  // differently the next time. The files go in `folder`, if one is given.
  Snapshot(Source& source, SurveyOptions options, std::optional<fs::path> folder, Work& work);

  [[nodiscard]] Target& weights() override { return arrays_; }

  // Logs a chunk's changes, and then writes them. Any thread may call.
  void patch(const Chunk& chunk, const ChangeScan& scan, Bytes new_cells, UndoLog& log);
  void undo(const UndoLog& log);

  std::size_t admit(const TensorSpec& tensor, const Box& block) override;
  void overwrite(std::size_t slot, const Box& box, Bytes cells) override;

 private:
  std::uint8_t* allocate(std::uint64_t bytes);

  std::optional<fs::path> folder_;
  Share share_;
  std::vector<std::shared_ptr<std::uint8_t>> segments_;
  std::span<std::uint8_t> free_;
  std::uint64_t allocated_bytes_ = 0;
  std::map<std::string, std::size_t> slots_;
  Arrays arrays_;
};

}  // namespace sparsesync
