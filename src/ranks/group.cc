#include "sparsesync/group.h"
#include "base/wire.h"
#include "ranks/collective.h"

namespace sparsesync {
namespace {

class SingleProcess final : public Group {
 public:
  [[nodiscard]] int rank() const override { return 0; }
  [[nodiscard]] int size() const override { return 1; }
  std::vector<Buffer> all_gather(Buffer message, const Deadline& /*deadline*/) override {
    std::vector<Buffer> messages;
    messages.push_back(std::move(message));
    return messages;
  }
};

}  // namespace

std::vector<Buffer> Group::all_to_all(std::vector<Buffer> messages, const Deadline& deadline) {
  Buffer packed;
  for (const Buffer& message : messages) put_sized(packed, message);
  messages = all_gather(std::move(packed), deadline);
  for (Buffer& message : messages) {
    if (message.empty()) continue;
    WireReader reader(message, kRankMessage);
    Bytes mine = reader.sized();
    for (int other = 0; other < rank() && !reader.at_end(); ++other) mine = reader.sized();
    message = Buffer(mine.begin(), mine.end());
  }
  return messages;
}

std::shared_ptr<Group> single_process() {
  return std::make_shared<SingleProcess>();
}

}  // namespace sparsesync
