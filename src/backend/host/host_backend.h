#pragma once

#include "backend/backend.h"

namespace sparsesync {

// Computes on the call's threads, and reaches the weights through Source::read and Target::write.
class HostBackend final : public Backend {
 public:
  std::vector<Sum> read(const ReadJob& job, Parts parts, CallContext& context) override;
  std::vector<EncodedPart> encode(const EncodeJob& job, Parts parts, CallContext& context) override;
  std::vector<ReplayedPart> replay(const ReplayJob& job, Parts parts,
                                   CallContext& context) override;
  void note(const NoteJob& job, Parts parts, CallContext& context) override;
  void cast(const CastJob& job, Parts parts, CallContext& context) override;
  void find_peaks(const PeakJob& job, Parts parts, CallContext& context) override;
};

}  // namespace sparsesync
