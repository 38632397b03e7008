#pragma once

#include <atomic>
#include <exception>
#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <string>
#include <vector>

#include "sparsesync/store.h"

namespace sparsesync {

// Gets a store's objects, counts their bytes, and learns how far away the store is. Any thread may
// call.
class ObjectReader {
 public:
  // The start of an object.
  struct Request {
    std::string key;
    std::uint64_t most_bytes = 0;
  };

  struct Answer {
    std::optional<Buffer> bytes;
    std::exception_ptr failure;
  };
  using Answers = std::map<std::string, Answer>;

  explicit ObjectReader(std::shared_ptr<Store> store);

  [[nodiscard]] Store& store() const { return *store_; }
  [[nodiscard]] std::uint64_t downloaded_bytes() const { return downloaded_bytes_; }
  void count_download(std::uint64_t bytes) { downloaded_bytes_ += bytes; }
  // Of the quickest request so far. Zero before the first.
  [[nodiscard]] Seconds round_trip() const;

  std::optional<Buffer> get(const std::string& key, ByteRange range, const Deadline& deadline);

  // Makes the requests side by side, so that they take one round trip. The next get() of each has
  // its answer, or its failure. It does nothing on a store without parallel transfers.
  void ask_at_once(std::vector<Request> requests, const Deadline& deadline);
  // The same in two steps, for answers that are to count only later. The second drops all others.
  Answers ask_aside(const std::vector<Request>& requests, const Deadline& deadline);
  void set_answers(Answers answers);
  [[nodiscard]] bool has_answer(const std::string& key) const;
  // An answer that an object is absent, or a failure, is soon out of date.
  void forget_misses();
  void forget_answers() { set_answers({}); }

 private:
  std::optional<Buffer> ask(const std::string& key, ByteRange range, const Deadline& deadline);

  std::shared_ptr<Store> store_;
  std::atomic<std::uint64_t> downloaded_bytes_ = 0;
  mutable std::mutex mutex_;
  std::optional<Seconds> round_trip_;
  Answers answers_;
};

}  // namespace sparsesync
