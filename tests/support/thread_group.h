#pragma once

#include <condition_variable>
#include <deque>
#include <functional>
#include <mutex>
#include <thread>
#include <vector>

#include "sparsesync/error.h"
#include "sparsesync/group.h"
#include "support/model.h"
#include "tensor/dtype.h"

namespace sparsesync::test {

// Each rank takes a slice of each unpacked matrix along `axis`, and the last takes the other
// tensors.
inline std::vector<Shard> slice_of(Model& model, int rank, int ranks, std::size_t axis) {
  std::vector<Shard> shards;
  for (Shard& shard : model.shards()) {
    TensorView& view = shard.view;
    const bool is_split =
        view.shape.size() == 2 && view.shape[0] > 0 && element_bits(view.dtype) >= 8;
    if (is_split) {
      const auto width = static_cast<std::int64_t>(cell_bytes(view.dtype));
      const std::int64_t size = view.shape[axis];
      view.byte_strides = {view.shape[1] * width, width};
      shard.offset = {0, 0};
      shard.offset[axis] = size * rank / ranks;
      view.shape[axis] = size * (rank + 1) / ranks - shard.offset[axis];
      view.data =
          static_cast<std::uint8_t*>(view.data) + shard.offset[axis] * view.byte_strides[axis];
    }
    if (is_split || rank + 1 == ranks) shards.push_back(std::move(shard));
  }
  return shards;
}

inline std::vector<Shard> columns_of(Model& model, const Group& group) {
  return slice_of(model, group.rank(), group.size(), 1);
}

// A group of threads. A rank that waits for one that has ended its turn times out at once.
class Ranks {
 public:
  explicit Ranks(int size) : sent_(static_cast<std::size_t>(size)), has_ended_(sent_.size()) {}

  [[nodiscard]] int size() const { return static_cast<int>(sent_.size()); }
  std::shared_ptr<Group> group(int rank) { return std::make_shared<Member>(*this, rank); }

  // Runs `act` once for each rank, each on a thread, and returns what each threw.
  std::vector<std::exception_ptr> attempt(const std::function<void(int)>& act) {
    std::vector<std::exception_ptr> failures(sent_.size());
    has_ended_.assign(sent_.size(), false);
    std::vector<std::jthread> threads;
    threads.reserve(sent_.size());
    for (int rank = 0; rank < size(); ++rank) {
      threads.emplace_back([&, rank] {
        try {
          act(rank);
        } catch (...) {
          failures[rank] = std::current_exception();
        }
        const std::lock_guard lock(mutex_);
        has_ended_[rank] = true;
        changed_.notify_all();
      });
    }
    threads.clear();
    return failures;
  }
  void run(const std::function<void(int)>& act) {
    for (const std::exception_ptr& failure : attempt(act)) {
      if (failure) std::rethrow_exception(failure);
    }
  }

  // Is called, under a lock, once a rank's message is on its way.
  std::function<void(int rank, const Buffer&)> on_sent;

 private:
  class Member final : public Group {
   public:
    Member(Ranks& ranks, int rank) : ranks_(ranks), rank_(rank) {}

    [[nodiscard]] int rank() const override { return rank_; }
    [[nodiscard]] int size() const override { return ranks_.size(); }
    std::vector<Buffer> all_gather(Buffer message, const Deadline& /*deadline*/) override {
      std::unique_lock lock(ranks_.mutex_);
      const std::size_t round = ranks_.sent_[rank_].size();
      ranks_.sent_[rank_].push_back(std::move(message));
      ranks_.changed_.notify_all();
      if (ranks_.on_sent) ranks_.on_sent(rank_, ranks_.sent_[rank_].back());
      std::vector<Buffer> all;
      for (int other = 0; other < size(); ++other) {
        const std::deque<Buffer>& sent = ranks_.sent_[other];
        ranks_.changed_.wait(lock, [&] { return sent.size() > round || ranks_.has_ended_[other]; });
        if (sent.size() <= round) throw TimeoutError("timed out while waiting for the other ranks");
        all.push_back(sent[round]);
      }
      return all;
    }

   private:
    Ranks& ranks_;
    int rank_;
  };

  std::mutex mutex_;
  std::condition_variable changed_;
  std::vector<std::deque<Buffer>> sent_;
  std::vector<bool> has_ended_;
};

inline void run_ranks(int size, const std::function<void(const std::shared_ptr<Group>&)>& act) {
  Ranks ranks(size);
  ranks.run([&](int rank) { act(ranks.group(rank)); });
}

}  // namespace sparsesync::test
