#include "stream/object_reader.h"

#include <algorithm>

#include "base/fail.h"
#include "base/transfers.h"

namespace sparsesync {

ObjectReader::ObjectReader(std::shared_ptr<Store> store) : store_(std::move(store)) {
  if (!store_) fail<std::invalid_argument>("the store is null");
}

Seconds ObjectReader::round_trip() const {
  const std::lock_guard lock(mutex_);
  return round_trip_.value_or(Seconds(0));
}

std::optional<Buffer> ObjectReader::get(const std::string& key, ByteRange range,
                                        const Deadline& deadline) {
  deadline.check("reading from the store");
  std::unique_lock lock(mutex_);
  const auto answer = range.offset == 0 ? answers_.extract(key) : decltype(answers_)::node_type();
  lock.unlock();
  if (!answer) return ask(key, range, deadline);
  if (answer.mapped().failure) std::rethrow_exception(answer.mapped().failure);
  std::optional<Buffer> bytes = std::move(answer.mapped().bytes);
  if (bytes && bytes->size() > range.length) bytes->resize(range.length);
  return bytes;
}

std::optional<Buffer> ObjectReader::ask(const std::string& key, ByteRange range,
                                        const Deadline& deadline) {
  const Seconds start = deadline.runtime().now();
  std::optional<Buffer> bytes = store_->get(key, range, deadline.for_waiting());
  const Seconds taken = deadline.runtime().now() - start;
  if (bytes) downloaded_bytes_ += bytes->size();
  const std::lock_guard lock(mutex_);
  round_trip_ = std::min(taken, round_trip_.value_or(taken));
  return bytes;
}

void ObjectReader::ask_at_once(std::vector<Request> requests, const Deadline& deadline) {
  std::erase_if(requests, [&](const Request& request) { return has_answer(request.key); });
  Answers answers = ask_aside(requests, deadline);
  const std::lock_guard lock(mutex_);
  answers_.merge(answers);
}

ObjectReader::Answers ObjectReader::ask_aside(const std::vector<Request>& requests,
                                              const Deadline& deadline) {
  Answers answers;
  if (requests.size() < 2 || store_->parallel_transfers() == 0) return answers;
  Transfers transfers(store_->parallel_small_reads(), deadline);
  for (const Request& request : requests) {
    transfers.add([&](const Deadline& lane) {
      Answer answer;
      try {
        answer.bytes = ask(request.key, {0, request.most_bytes}, lane);
      } catch (const StoreError&) {
        answer.failure = std::current_exception();
      }
      const std::lock_guard lock(mutex_);
      answers[request.key] = std::move(answer);
    });
  }
  transfers.wait(requests.size(), deadline, "reading from the store");
  return std::exchange(answers, {});
}

void ObjectReader::set_answers(Answers answers) {
  const std::lock_guard lock(mutex_);
  answers_ = std::move(answers);
}

bool ObjectReader::has_answer(const std::string& key) const {
  const std::lock_guard lock(mutex_);
  return answers_.contains(key);
}

void ObjectReader::forget_misses() {
  const std::lock_guard lock(mutex_);
  std::erase_if(answers_, [](const auto& entry) { return !entry.second.bytes; });
}

}  // namespace sparsesync
