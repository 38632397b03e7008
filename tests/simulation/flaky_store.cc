#include "simulation/flaky_store.h"

#include <array>
#include <deque>

#include "format/keys.h"
#include "sparsesync/error.h"
#include "store/builtin.h"
#include "store/poll_pace.h"

namespace sparsesync::test {

class FlakyNetwork::Link final : public Store {
 public:
  explicit Link(FlakyNetwork& network) : network_(network), truth_(network.truth_) {}

  [[nodiscard]] std::string name() const override { return truth_->name(); }
  [[nodiscard]] int parallel_transfers() const override { return network_.parallel_transfers_; }

  // The stores that move buckets in parallel are also those with long polls.
  void wait_for(const std::string& key, Seconds longest, const Deadline& deadline) override {
    if (parallel_transfers() == 0) return poll_for(*this, key, longest, pace_, deadline);
    const Seconds end = network_.scheduler_.now() + longest;
    begin(deadline);
    while (network_.scheduler_.now() < end && !truth_->get(key, {}, deadline)) {
      network_.delay(end - network_.scheduler_.now(), deadline, &network_);
    }
  }

  std::optional<Buffer> get(const std::string& key, ByteRange range,
                            const Deadline& deadline) override {
    begin(deadline);
    std::optional<Buffer> bytes = truth_->get(key, range, deadline);
    if (bytes && network_.strikes("stale replica")) network_.veils_[key] = {network_.soon()};
    if (bytes && is_uncommitted_bucket(key)) ++network_.counts_["buckets fetched early"];
    if (bytes && keys::is_bucket(key) && is_listed_span(key))
      ++network_.counts_["buckets of spans fetched"];
    const Veil* veil = veil_of(key);
    if (!bytes || (veil != nullptr && !veil->is_torn)) return std::nullopt;
    if (veil != nullptr) bytes->resize(bytes->size() / 2);
    if (!bytes->empty() && network_.strikes("flipped bit")) {
      (*bytes)[network_.random_() % bytes->size()] ^= 0x10;
    }
    return bytes;
  }

  std::vector<ObjectInfo> list(const std::string& folder, const Deadline& deadline) override {
    begin(deadline);
    std::vector<ObjectInfo> objects = truth_->list(folder, deadline);
    std::erase_if(objects,
                  [&](const ObjectInfo& object) { return veil_of(object.key) != nullptr; });
    return objects;
  }

  void put(const std::string& key, Bytes content, const Deadline& deadline) override {
    write(key, deadline, [truth = truth_, key, copy = Buffer(content.begin(), content.end())] {
      truth->put(key, copy, Deadline());
      return true;
    });
  }

  bool create(const std::string& key, Bytes content, const Deadline& deadline) override {
    return write(key, deadline,
                 [truth = truth_, key, copy = Buffer(content.begin(), content.end())] {
                   return truth->create(key, copy, Deadline());
                 });
  }

  void remove(const std::string& key, const Deadline& deadline) override {
    write(key, deadline, [truth = truth_, key] {
      truth->remove(key, Deadline());
      return false;
    });
  }

 private:
  void begin(const Deadline& deadline) {
    is_dead_ = is_dead_ || network_.strikes("crash");
    if (is_dead_) throw Killed();
    network_.scheduler_.sleep(network_.distance_ + Seconds(0.0005) * (1 + network_.random_() % 4));
    if (network_.strikes("slow")) network_.delay(Seconds(network_.random_() % 20), deadline);
    network_.land_until(network_.scheduler_.now());
    if (network_.strikes("failure")) throw StoreError("the request failed");
  }

  bool write(const std::string& key, const Deadline& deadline,
             const std::function<bool()>& effect) {
    network_.first_writes_.emplace(key, network_.scheduler_.now());
    begin(deadline);
    if (network_.strikes("late effect")) {
      network_.on_their_way_.emplace(network_.soon(), effect);
      throw StoreError("the request timed out");
    }
    const bool is_new = !truth_->get(key, {}, deadline);
    bool result = effect();
    if (is_new && result && network_.strikes("late visibility")) {
      network_.veils_[key] = {network_.soon(), network_.random_() % 2 == 0};
    }
    network_.scheduler_.signal(&network_);
    if (network_.strikes("repeat")) result = effect();
    if (network_.strikes("lost answer")) throw StoreError("the answer was lost");
    return result;
  }

  [[nodiscard]] bool is_uncommitted_bucket(const std::string& key) const {
    return keys::is_bucket(key) && !network_.first_writes_.contains(keys::numbered(
                                       keys::kManifests, keys::version_of(key).value()));
  }

  [[nodiscard]] bool is_listed_span(const std::string& key) const {
    const std::optional<Buffer> list = truth_->get(keys::kSpanList, {0, UINT64_MAX}, Deadline());
    return list && std::ranges::count(parse_span_list(*list, "it").spans,
                                      keys::attempt_of(key).value(), &DataRef::attempt) > 0;
  }

  const Veil* veil_of(const std::string& key) {
    const auto veil = network_.veils_.find(key);
    const bool lasts =
        veil != network_.veils_.end() && veil->second.until > network_.scheduler_.now();
    return lasts ? &veil->second : nullptr;
  }

  FlakyNetwork& network_;
  std::shared_ptr<Store> truth_;
  PollPace pace_{Seconds(0.2)};  // Slower than a real one, since each poll costs two turns.
  bool is_dead_ = false;
};

class FlakyNetwork::Rank final : public Group {
 public:
  using Messages = std::vector<std::deque<Buffer>>;  // All that each rank has sent.

  Rank(FlakyNetwork& network, std::shared_ptr<Messages> sent, int rank)
      : network_(network), sent_(std::move(sent)), rank_(rank) {}

  [[nodiscard]] int rank() const override { return rank_; }
  [[nodiscard]] int size() const override { return static_cast<int>(sent_->size()); }

  std::vector<Buffer> all_gather(Buffer message, const Deadline& deadline) override {
    Scheduler& scheduler = network_.scheduler_;
    if (network_.strikes("late rank")) scheduler.sleep(Seconds(network_.random_() % 20));
    const std::size_t round = (*sent_)[rank_].size();
    (*sent_)[rank_].push_back(std::move(message));
    scheduler.signal(sent_.get());
    std::vector<Buffer> all;
    for (const std::deque<Buffer>& sent : *sent_) {
      while (sent.size() <= round) {
        deadline.check("waiting for the other ranks");
        scheduler.wait(sent_.get(), scheduler.now() + deadline.remaining() + Seconds(0.001));
      }
      all.push_back(sent[round]);
    }
    return all;
  }

 private:
  FlakyNetwork& network_;
  std::shared_ptr<Messages> sent_;
  int rank_;
};

// Each seed has its own mix of faults, since one that is common can hide the others.
FlakyNetwork::FlakyNetwork(std::shared_ptr<Store> truth, Scheduler& scheduler, Random& random)
    : truth_(std::move(truth)),
      scheduler_(scheduler),
      random_(random),
      parallel_transfers_(random() % 3 == 0 ? 0 : 1 + static_cast<int>(random() % 3)) {
  constexpr std::array<std::uint64_t, 4> kRates = {0, 1, 3, 10};
  for (const char* fault :
       {"crash", "slow", "failure", "flipped bit", "stale replica", "late rank"}) {
    per_mille_[fault] = kRates.at(random() % kRates.size());
  }
  for (const char* fault : {"late effect", "late visibility", "repeat", "lost answer"}) {
    per_mille_[fault] = 5 * kRates.at(random() % kRates.size());
  }
}

std::shared_ptr<Store> FlakyNetwork::connect() {
  return std::make_shared<Link>(*this);
}

std::vector<std::shared_ptr<Group>> FlakyNetwork::make_group(int ranks) {
  std::vector<std::shared_ptr<Group>> group(ranks);
  const auto sent = std::make_shared<Rank::Messages>(ranks);
  for (int rank = 0; rank < ranks && ranks > 1; ++rank) {
    group[rank] = std::make_shared<Rank>(*this, sent, rank);
  }
  return group;
}

void FlakyNetwork::heal() {
  is_healed_ = true;
  land_until(Seconds::max());
  veils_.clear();
}

bool FlakyNetwork::strikes(const std::string& fault) {
  if (is_healed_ || random_() % 1000 >= per_mille_.at(fault)) return false;
  ++counts_["fault: " + fault];
  return true;
}

// Given `unless`, it may end sooner, and does so when that is signalled.
void FlakyNetwork::delay(Seconds duration, const Deadline& deadline, const void* unless) {
  const Seconds end = scheduler_.now() + duration;
  do {
    deadline.check("a slow request");
    scheduler_.wait(unless, std::min(end, scheduler_.now() + Seconds(0.5)));
  } while (unless == nullptr && scheduler_.now() < end);
}

// From a few requests to longer than a reader retries.
Seconds FlakyNetwork::soon() {
  return scheduler_.now() + Seconds(0.002) * (1 << (random_() % 12));
}

void FlakyNetwork::land_until(Seconds time) {
  while (!on_their_way_.empty() && on_their_way_.begin()->first <= time) {
    on_their_way_.extract(on_their_way_.begin()).mapped()();
  }
}

}  // namespace sparsesync::test
