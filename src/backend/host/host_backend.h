#pragma once

#include "backend/backend.h"

namespace sparsesync {

// Computes on the call's threads, and reaches the weights through Source::read and Target::write.
class HostBackend final : public Backend {
 public:
  std::vector<Sum> read(const ReadJob& job, Parts parts, Work& work) override;
  std::vector<EncodedPart> encode(const EncodeJob& job, Parts parts, Work& work) override;
  std::vector<ReplayedPart> replay(const ReplayJob& job, Parts parts, Work& work) override;
  void note(const NoteJob& job, Parts parts, Work& work) override;
  void cast(const CastJob& job, Parts parts, Work& work) override;
};

}  // namespace sparsesync
