#pragma once

#include <cstdint>
#include <exception>
#include <functional>
#include <memory>
#include <string_view>
#include <vector>

#include "base/call_context.h"
#include "sparsesync/group.h"
#include "tensor/matching.h"

namespace sparsesync {

inline constexpr std::string_view kRankMessage = "another rank's message";

// The ranks of a group during one call. What fails on one rank is thrown on all, so none is left
// waiting, and a call that went wrong leaves nothing behind that could confuse the next. Every rank
// must call the methods that are not const, in the same order.
class Collective {
 public:
  // A null group stands for a single process. The deadline must outlive this.
  Collective(std::shared_ptr<Group> group, const Deadline& deadline);

  [[nodiscard]] int rank() const { return rank_; }
  [[nodiscard]] int size() const { return size_; }
  [[nodiscard]] bool leads() const { return rank_ == 0; }
  [[nodiscard]] bool is_alone() const { return size_ == 1; }
  [[nodiscard]] Coverage coverage() const {
    return is_alone() ? Coverage::kWhole : Coverage::kPart;
  }
  // Whether trying again within this call is of no use.
  [[nodiscard]] bool is_broken() const { return broken_ != nullptr; }

  // Comes first. Throws std::invalid_argument unless every rank names the same call. Where calls
  // are numbered, a rank that is behind gets TimeoutError, and the others wait for its next.
  void begin_call(std::string_view call, std::uint64_t number = 0);
  // Returns only if `act` returned on every rank. The methods below are for use within it, and
  // what they throw may be caught only outside it.
  void all_or_none(const std::function<void()>& act);

  std::vector<Buffer> gather(Buffer message);
  // Sends each rank its own message, and returns what each sent to this one.
  std::vector<Buffer> deal(std::vector<Buffer> messages);
  // Every rank gets what the leader gave.
  Buffer broadcast(Buffer message);
  std::uint64_t broadcast(std::uint64_t number);
  bool agrees(Buffer message);
  bool any(bool condition);
  void barrier() { gather({}); }

 private:
  enum class Tag : std::uint8_t { kHello, kCall, kData, kEnd, kFailure };

  std::vector<Buffer> exchange(Tag tag, std::vector<Buffer> messages, const Deadline& deadline);
  std::vector<Buffer> exchange_in_step(Tag tag, std::vector<Buffer> messages);
  void tell_of(const std::exception_ptr& failure);
  void note_failures(const std::vector<Buffer>& messages);

  std::shared_ptr<Group> group_;
  const Deadline& deadline_;
  int rank_ = 0;
  int size_ = 1;
  std::uint8_t depth_ = 0;     // Of all_or_none().
  std::exception_ptr heard_;   // A failure at this depth that every rank knows of.
  std::exception_ptr broken_;  // Why no more can be exchanged in this call.
};

// The context of a call that the ranks of a group make together. A function that takes one may
// exchange messages, so every rank must call it.
struct GroupCall : CallContext {
  GroupCall(int threads, Deadline call_deadline, std::shared_ptr<Group> group = nullptr)
      : CallContext(threads, std::move(call_deadline)), ranks(std::move(group), deadline) {}

  // The whole of a call.
  void run(std::string_view call, const std::function<void()>& act) {
    ranks.begin_call(call);
    ranks.all_or_none(act);
  }

  Collective ranks;
};

}  // namespace sparsesync
