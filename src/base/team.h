#pragma once

#include <cstdint>
#include <exception>
#include <functional>
#include <memory>
#include <string_view>
#include <vector>

#include "sparsesync/group.h"

namespace sparsesync {

inline constexpr std::string_view kRankMessage = "another rank's message";

// The ranks of a group during one call. What fails on one rank is thrown on all, so none is left
// waiting, and a call that went wrong leaves nothing behind that could confuse the next.
// Every method that takes a deadline is collective.
class Team {
 public:
  // Null stands for a single process.
  explicit Team(std::shared_ptr<Group> group = nullptr);

  [[nodiscard]] int rank() const { return rank_; }
  [[nodiscard]] bool leads() const { return rank_ == 0; }
  [[nodiscard]] bool is_alone() const { return size_ == 1; }
  // Whether trying again within this call is of no use.
  [[nodiscard]] bool is_broken() const { return broken_ != nullptr; }

  // Comes first. Throws std::invalid_argument unless every rank names the same call.
  // Where calls are numbered, a rank that is behind gets TimeoutError, and the others wait for its
  // next.
  void meet(std::string_view call, const Deadline& deadline, std::uint64_t number = 0);
  // Returns only if `act` returned on every rank. The methods below are for use within it, and
  // what they throw may be caught only outside it.
  void together(const Deadline& deadline, const std::function<void()>& act);

  std::vector<Buffer> gather(Buffer message, const Deadline& deadline);
  Buffer leaders(Buffer message, const Deadline& deadline);
  std::uint64_t leaders(std::uint64_t number, const Deadline& deadline);
  bool agrees(Buffer message, const Deadline& deadline);
  bool any(bool condition, const Deadline& deadline);
  void barrier(const Deadline& deadline) { gather({}, deadline); }

 private:
  enum class Tag : std::uint8_t { kHello, kCall, kData, kEnd, kFailure };

  std::vector<Buffer> exchange(Tag tag, Buffer message, const Deadline& deadline);
  std::vector<Buffer> step(Tag tag, Buffer message, const Deadline& deadline);
  void tell_of(const std::exception_ptr& failure, const Deadline& deadline);
  void note_failures(const std::vector<Buffer>& messages);

  std::shared_ptr<Group> group_;
  int rank_ = 0;
  int size_ = 1;
  std::uint8_t depth_ = 0;     // Of together().
  std::exception_ptr heard_;   // A failure at this depth that every rank knows of.
  std::exception_ptr broken_;  // Why no more can be exchanged in this call.
};

}  // namespace sparsesync
