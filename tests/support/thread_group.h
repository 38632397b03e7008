#pragma once

#include <barrier>
#include <functional>
#include <thread>
#include <vector>

#include "sparsesync/group.h"
#include "support/model.h"
#include "tensor/dtype.h"

namespace sparsesync::test {

// Each rank takes some columns of each unpacked matrix, and the last takes the other tensors.
inline std::vector<Shard> columns_of(Model& model, const Group& group) {
  std::vector<Shard> shards;
  for (Shard& shard : model.shards()) {
    TensorView& view = shard.view;
    const bool is_split =
        view.shape.size() == 2 && view.shape[0] > 0 && element_bits(view.dtype) >= 8;
    if (is_split) {
      const auto width = static_cast<std::int64_t>(cell_bytes(view.dtype));
      const std::int64_t columns = view.shape[1];
      const std::int64_t first = columns * group.rank() / group.size();
      shard.offset = {0, first};
      view.shape[1] = columns * (group.rank() + 1) / group.size() - first;
      view.byte_strides = {columns * width, width};
      view.data = static_cast<std::uint8_t*>(view.data) + first * width;
    }
    if (is_split || group.rank() + 1 == group.size()) shards.push_back(std::move(shard));
  }
  return shards;
}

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
