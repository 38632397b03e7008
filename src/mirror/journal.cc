#include "mirror/journal.h"

#include "base/bounds.h"
#include "format/frame.h"
#include "tensor/patch.h"

namespace sparsesync {

void write_journal(const File& file, std::span<const BlockPatch> patches) {
  std::uint64_t written = 0;
  Buffer body;
  for (std::size_t i = 0; i < patches.size(); ++i) {
    put_patch(body, patches[i]);
    if (body.size() < 4 * limits::kMiB && i + 1 < patches.size()) continue;
    const Buffer frame = make_frame(FrameKind::kJournal, body);
    file.write_at(written, frame);
    written += frame.size();
    body.clear();
  }
}

void replay_journal(Bytes journal, Target& target) {
  constexpr std::string_view kWhat = "the mirror's journal";
  while (!journal.empty()) {
    WireReader reader(take_frame(journal, FrameKind::kJournal, kWhat).body, kWhat);
    while (!reader.at_end()) {
      const BlockPatch patch = take_patch(reader, target.shards());
      // A cell that a power loss tore holds neither value. The digest finds it afterwards.
      target.write({&patch, 1}, Direction::kForward);
    }
  }
  target.finish();
}

}  // namespace sparsesync
