#include "sparsesync/group.h"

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

std::shared_ptr<Group> single_process() {
  return std::make_shared<SingleProcess>();
}

}  // namespace sparsesync
