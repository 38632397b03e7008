#pragma once

#include <barrier>
#include <functional>
#include <thread>
#include <vector>

#include "sparsesync/group.h"

namespace sparsesync::test {

// Runs `act` once for each rank, each on a thread.
inline void run_ranks(int size, const std::function<void(const std::shared_ptr<Group>&)>& act) {
  class Member final : public Group {
   public:
    Member(int rank, std::vector<Buffer>& messages, std::barrier<>& meeting)
        : rank_(rank), messages_(messages), meeting_(meeting) {}

    [[nodiscard]] int rank() const override { return rank_; }
    [[nodiscard]] int size() const override { return static_cast<int>(messages_.size()); }
    std::vector<Buffer> all_gather(Buffer message, const Deadline& /*deadline*/) override {
      messages_[static_cast<std::size_t>(rank_)] = std::move(message);
      meeting_.arrive_and_wait();
      std::vector<Buffer> all = messages_;
      meeting_.arrive_and_wait();
      return all;
    }

   private:
    int rank_;
    std::vector<Buffer>& messages_;
    std::barrier<>& meeting_;
  };

  std::vector<Buffer> messages(static_cast<std::size_t>(size));
  std::barrier<> meeting(size);
  std::vector<std::jthread> ranks;
  ranks.reserve(messages.size());
  for (int rank = 0; rank < size; ++rank) {
    ranks.emplace_back(act, std::make_shared<Member>(rank, messages, meeting));
  }
}

}  // namespace sparsesync::test
