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
#include "delta/intake.h"
#include "tensor/arrays.h"

namespace sparsesync {

// What takes a snapshot back over one delta.
struct UndoLog {
  explicit UndoLog(std::optional<fs::path> folder) : spool(std::move(folder)) {}

  std::mutex mutex;
  Spool spool;
  std::vector<SharedBytes> records;
};

// A private copy of whole tensors, in memory or in mapped, nameless files.
class Snapshot final : public Sink {
 public:
  // Reads `source` once. The files go in `folder`, if one is given.
  Snapshot(Source& source, SurveyOptions options, std::optional<fs::path> folder, Work& work);

  [[nodiscard]] Target& weights() { return arrays_; }
  [[nodiscard]] const Layout& layout() const { return *layout_; }
  [[nodiscard]] const Schema& schema() const { return survey_.schema; }
  [[nodiscard]] const TensorDigests& digests() const { return survey_.digests; }
  [[nodiscard]] Hash128 digest() const { return survey_.digest(); }
  void set_digests(TensorDigests digests) { survey_.digests = std::move(digests); }

  // Logs a chunk's changes, and then writes them. Any thread may call.
  void patch(const Chunk& chunk, const ChangeScan& scan, Bytes new_cells, UndoLog& log);
  void undo(const UndoLog& log);

  std::size_t admit(const TensorSpec& tensor) override;
  void overwrite(std::size_t slot, const Box& box, Bytes cells) override;

 private:
  std::uint8_t* allocate(std::uint64_t bytes);

  std::optional<fs::path> folder_;
  std::vector<std::shared_ptr<std::uint8_t>> segments_;
  std::span<std::uint8_t> free_;
  std::uint64_t allocated_bytes_ = 0;
  std::map<std::string, std::size_t> slots_;
  Arrays arrays_;
  Survey survey_;
  std::optional<Layout> layout_;
};

}  // namespace sparsesync
