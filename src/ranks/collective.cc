#include "ranks/collective.h"

#include <algorithm>
#include <optional>
#include <utility>

#include "base/error_kind.h"
#include "base/fail.h"
#include "base/wire.h"

namespace sparsesync {
namespace {

// For telling the others of a call that has to end now.
constexpr Seconds kPartingTime{0.5};

std::vector<Buffer> for_all(Buffer message) {
  std::vector<Buffer> messages;
  messages.push_back(std::move(message));
  return messages;
}

}  // namespace

Collective::Collective(std::shared_ptr<Group> group, const Deadline& deadline)
    : group_(std::move(group)), deadline_(deadline) {
  if (!group_) return;
  rank_ = group_->rank();
  size_ = group_->size();
  if (rank_ < 0 || rank_ >= size_) {
    fail<std::invalid_argument>("a group of {} has no rank {}", size_, rank_);
  }
}

// The tag goes last, so that taking it off moves nothing.
std::vector<Buffer> Collective::exchange(Tag tag, std::vector<Buffer> messages,
                                         const Deadline& deadline) {
  if (broken_) std::rethrow_exception(broken_);
  for (Buffer& message : messages) message.push_back(static_cast<std::uint8_t>(tag));
  try {
    messages = group_->all_to_all(std::move(messages), deadline.for_waiting());
    if (std::ssize(messages) != size_ || std::ranges::count(messages, Buffer()) > 0) {
      fail<StoreError>("the group lost a message. Let nothing else use it.");
    }
    return messages;
  } catch (...) {
    broken_ = std::current_exception();
    throw;
  }
}

// A rank that timed out earlier has left messages behind, a hello among them. It cannot have named
// its call, though, since that comes only after every rank's hello.
void Collective::begin_call(std::string_view call, std::uint64_t number) {
  if (is_alone()) return;
  Buffer mine;
  put_varint(mine, number);
  put_sized(mine, bytes_of(call));
  std::vector<Buffer> messages;
  const auto all_say = [&](Tag tag, Buffer message) {
    deadline_.check("waiting for the other ranks");
    messages = exchange(tag, for_all(std::move(message)), deadline_);
    return std::ranges::all_of(messages, [&](const Buffer& one) { return Tag{one.back()} == tag; });
  };
  std::vector<std::string_view> calls;
  while (calls.size() < static_cast<std::size_t>(size_)) {
    calls.clear();
    if (!all_say(Tag::kHello, {}) || !all_say(Tag::kCall, mine)) continue;
    for (const Buffer& message : messages) {
      WireReader reader(message, kRankMessage);
      const std::uint64_t theirs = reader.varint();
      if (theirs == number) calls.push_back(text_of(reader.sized()));
      if (theirs <= number) continue;
      fail<TimeoutError>(
          "the other ranks gave up on call {} to {}, and are at call {}. Call again to join them.",
          number, call, theirs);
    }
  }
  for (std::size_t rank = 1; rank < calls.size(); ++rank) {
    if (calls[rank] == calls[0]) continue;
    fail<std::invalid_argument>(
        "rank 0 is to {}, but rank {} to {}. Every rank must make the same calls",
        printable(calls[0]), rank, printable(calls[rank]));
  }
}

void Collective::all_or_none(const std::function<void()>& act) {
  if (is_alone()) return act();
  ++depth_;
  try {
    act();
    exchange_in_step(Tag::kEnd, for_all({}));
  } catch (...) {
    if (!heard_ && !broken_) tell_of(std::current_exception());
    heard_ = nullptr;
    --depth_;
    throw;
  }
  --depth_;
}

// The others get it in place of whatever they are waiting for.
void Collective::tell_of(const std::exception_ptr& failure) {
  std::optional<ErrorKind> kind;
  std::string text = "it failed";
  bool must_end = true;
  try {
    std::rethrow_exception(failure);
  } catch (const std::exception& error) {
    kind = kind_of(error);
    text = error.what();
    must_end = !kind || kind == ErrorKind::kTimeout;
  } catch (...) {
    // It has no words.
  }
  Buffer message{depth_, static_cast<std::uint8_t>(kind.value_or(ErrorKind::kStore))};
  put_sized(message, bytes_of(text));
  try {
    note_failures(exchange(Tag::kFailure, for_all(std::move(message)),
                           must_end ? deadline_.afterwards(kPartingTime) : deadline_));
  } catch (...) {
    // This rank's own failure is the one to report.
  }
}

void Collective::note_failures(const std::vector<Buffer>& messages) {
  for (std::size_t rank = 0; rank < messages.size() && !broken_; ++rank) {
    if (Tag{messages[rank].back()} == Tag::kHello) {
      broken_ = std::make_exception_ptr(TimeoutError(
          fmt::format("rank {} gave up on this call. Call again on every rank.", rank)));
    }
    if (Tag{messages[rank].back()} != Tag::kFailure) continue;
    WireReader reader(messages[rank], kRankMessage);
    // A failure further out means that its rank is not going to try again.
    std::exception_ptr& slot = reader.fixed<std::uint8_t>() < depth_ ? broken_ : heard_;
    const auto kind = static_cast<ErrorKind>(reader.varint(static_cast<int>(ErrorKind::kLast)));
    const std::string text =
        fmt::format("on rank {}: {}", rank, printable(text_of(reader.sized())));
    if (!slot) slot = make_error(kind, text);
  }
}

std::vector<Buffer> Collective::exchange_in_step(Tag tag, std::vector<Buffer> messages) {
  messages = exchange(tag, std::move(messages), deadline_);
  note_failures(messages);
  for (Buffer& one : messages) {
    if (Tag{one.back()} != tag && !heard_ && !broken_) {
      broken_ = std::make_exception_ptr(std::invalid_argument(
          "the ranks are out of step. Give each the same options, and make the same calls"));
    }
    one.pop_back();
  }
  if (broken_ || heard_) std::rethrow_exception(broken_ ? broken_ : heard_);
  return messages;
}

std::vector<Buffer> Collective::gather(Buffer message) {
  return deal(for_all(std::move(message)));
}

std::vector<Buffer> Collective::deal(std::vector<Buffer> messages) {
  if (is_alone()) return messages;
  return exchange_in_step(Tag::kData, std::move(messages));
}

Buffer Collective::broadcast(Buffer message) {
  return std::move(gather(leads() ? std::move(message) : Buffer())[0]);
}

std::uint64_t Collective::broadcast(std::uint64_t number) {
  Buffer message;
  put_varint(message, number);
  message = broadcast(std::move(message));
  return WireReader(message, kRankMessage).varint();
}

bool Collective::agrees(Buffer message) {
  const std::vector<Buffer> messages = gather(std::move(message));
  return std::ranges::count(messages, messages[0]) == std::ssize(messages);
}

bool Collective::any(bool condition) {
  const std::vector<Buffer> messages = gather(Buffer(condition ? 1 : 0));
  return std::ranges::count(messages, Buffer()) < std::ssize(messages);
}

}  // namespace sparsesync
