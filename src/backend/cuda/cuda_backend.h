#pragma once

#include "backend/backend.h"

namespace sparsesync::cuda {

// Computes on the device that holds the parts. Chunks of the sparse route never leave it, and the
// host codes the others.
class CudaBackend final : public Backend {
 public:
  explicit CudaBackend(Device& device) : device_(device) {}

  std::vector<Sum> read(const ReadJob& job, Parts parts, Work& work) override;
  std::vector<EncodedPart> encode(const EncodeJob& job, Parts parts, Work& work) override;
  std::vector<ReplayedPart> replay(const ReplayJob& job, Parts parts, Work& work) override;
  void note(const NoteJob& job, Parts parts, Work& work) override;
  void cast(const CastJob& job, Parts parts, Work& work) override;

 private:
  Device& device_;
};

}  // namespace sparsesync::cuda
