#pragma once

#include "backend/backend.h"

namespace sparsesync::cuda {

// Computes on the device that holds the parts. Chunks of the sparse route never leave it, and the
// host codes the others.
class CudaBackend final : public Backend {
 public:
  explicit CudaBackend(Device& device) : device_(device) {}

  std::vector<Sum> read(const ReadJob& job, Parts parts, CallContext& context) override;
  std::vector<EncodedPart> encode(const EncodeJob& job, Parts parts, CallContext& context) override;
  std::vector<ReplayedPart> replay(const ReplayJob& job, Parts parts,
                                   CallContext& context) override;
  void note(const NoteJob& job, Parts parts, CallContext& context) override;
  void cast(const CastJob& job, Parts parts, CallContext& context) override;
  void find_peaks(const PeakJob& job, Parts parts, CallContext& context) override;

 private:
  Device& device_;
};

}  // namespace sparsesync::cuda
