#include "sparsesync/store.h"

#include <algorithm>

#include "base/fail.h"
#include "base/folder.h"
#include "store/builtin.h"

namespace sparsesync {
namespace {

constexpr Seconds kPollInterval{0.02};

[[noreturn]] void fail_read_only(const Store& store) {
  fail<UnsupportedError>("{} can only be read. Use the store that it serves.", quote(store.name()));
}

bool is_key_part(std::string_view part) {
  return is_plain_name(part) && !part.starts_with('.');
}

}  // namespace

void poll_for(Store& store, const std::string& key, Seconds longest, PollPace& pace,
              const Deadline& deadline) {
  const Seconds end = deadline.runtime().now() + longest;
  for (Seconds left = longest; left > Seconds(0); left = end - deadline.runtime().now()) {
    deadline.sleep(std::min(left, pace.next_pause(deadline.runtime().now())),
                   "waiting for a new version");
    if (store.get(key, {0, 1}, deadline)) return pace.note_arrival();
  }
}

void Store::wait_for(const std::string& key, Seconds longest, const Deadline& deadline) {
  PollPace pace(kPollInterval);
  poll_for(*this, key, longest, pace, deadline);
}

void Store::put(const std::string& /*key*/, Bytes /*content*/, const Deadline& /*deadline*/) {
  fail_read_only(*this);
}

bool Store::create(const std::string& /*key*/, Bytes /*content*/, const Deadline& /*deadline*/) {
  fail_read_only(*this);
}

std::vector<ObjectInfo> Store::list(const std::string& /*folder*/, const Deadline& /*deadline*/) {
  fail_read_only(*this);
}

void Store::remove(const std::string& /*key*/, const Deadline& /*deadline*/) {
  fail_read_only(*this);
}

bool is_valid_key(std::string_view key) {
  const std::size_t slash = key.find('/');
  return is_key_part(key.substr(0, slash)) &&
         (slash == std::string_view::npos || is_key_part(key.substr(slash + 1)));
}

void require_valid_key(const std::string& key) {
  if (!is_valid_key(key))
    fail<std::invalid_argument>("{} is not a valid key of a store", quote(key));
}

ByteRange clip(ByteRange range, std::uint64_t object_bytes) {
  const std::uint64_t offset = std::min(range.offset, object_bytes);
  return {offset, std::min(range.length, object_bytes - offset)};
}

}  // namespace sparsesync
