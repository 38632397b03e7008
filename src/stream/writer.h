#pragma once

#include <optional>
#include <string>

#include "stream/reader.h"
#include "stream/upload.h"

namespace sparsesync {

// Decides which manifest becomes the next version, among publishers that may race, stall or die.
class StreamWriter {
 public:
  // With `resume` it fences out every earlier writer. Without, a stream that exists is a
  // ConflictError. It also tries each kind of write, so that an unfit store is refused now.
  StreamWriter(StreamReader& reader, bool resume, const Deadline& deadline);

  // Null while the stream is empty.
  [[nodiscard]] const ManifestPtr& tip() const { return tip_; }
  [[nodiscard]] std::uint64_t next_version() const { return tip_ ? tip_->version + 1 : 0; }

  [[nodiscard]] std::uint64_t epoch() const { return epoch_; }

  // For the next version. No two calls, in any process, give the same.
  Attempt start_attempt(bool is_delta, Runtime& runtime);

  // Finds out whether a commit that failed took effect. It makes no request otherwise.
  void settle(const Deadline& deadline);
  // Throws ConflictError, now and from then on, if another writer or stream has taken over.
  void require_in_charge(const Deadline& deadline);

  // Fills in the manifest's place in the stream and creates it. Returns false, with a new tip, if a
  // late commit of this writer or a predecessor took the number. `cost` is the delta's replay cost.
  bool append(Manifest manifest, std::uint64_t cost, Upload& upload, const Deadline& deadline);

 private:
  void claim_epoch(const Deadline& deadline);
  void try_writes(const Deadline& deadline);
  void take_over(ManifestPtr manifest);
  [[noreturn]] void give_up(std::string_view why);

  StreamReader& reader_;
  Store& store_;
  bool resume_;
  std::uint64_t stream_;
  std::uint64_t epoch_ = 0;
  ManifestPtr tip_;
  bool owns_expected_attempt_ = false;
  bool is_in_doubt_ = false;
  std::optional<std::string> conflict_;
};

}  // namespace sparsesync
