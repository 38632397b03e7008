#include "simulation/flaky_store.h"

#include <array>

#include "sparsesync/error.h"

namespace sparsesync::test {

class FlakyNetwork::Link final : public Store {
 public:
  explicit Link(FlakyNetwork& network) : network_(network), truth_(network.truth_) {}

  [[nodiscard]] std::string name() const override { return truth_->name(); }

  std::optional<Buffer> get(const std::string& key, ByteRange range,
                            const Deadline& deadline) override {
    begin(deadline);
    std::optional<Buffer> bytes = truth_->get(key, range, deadline);
    if (bytes && network_.strikes("stale replica")) network_.veils_[key] = {network_.soon()};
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
    network_.runtime_.sleep(Seconds(0.001));
    if (network_.strikes("interleaving")) network_.interleave();
    if (network_.strikes("slow"))
      deadline.sleep(Seconds(network_.random_() % 20), "a slow request");
    network_.land_until(network_.runtime_.now());
    if (network_.strikes("failure")) throw StoreError("the request failed");
  }

  bool write(const std::string& key, const Deadline& deadline,
             const std::function<bool()>& effect) {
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
    if (network_.strikes("repeat")) result = effect();
    if (network_.strikes("lost answer")) throw StoreError("the answer was lost");
    return result;
  }

  const Veil* veil_of(const std::string& key) {
    const auto veil = network_.veils_.find(key);
    const bool lasts =
        veil != network_.veils_.end() && veil->second.until > network_.runtime_.now();
    return lasts ? &veil->second : nullptr;
  }

  FlakyNetwork& network_;
  std::shared_ptr<Store> truth_;
  bool is_dead_ = false;
};

// Each seed has its own mix of faults, since one that is common can hide the others.
FlakyNetwork::FlakyNetwork(std::shared_ptr<Store> truth, Runtime& runtime, Random& random)
    : truth_(std::move(truth)), runtime_(runtime), random_(random) {
  constexpr std::array<std::uint64_t, 4> kRates = {0, 1, 3, 10};
  for (const char* fault : {"crash", "slow", "failure", "flipped bit", "stale replica"}) {
    per_mille_[fault] = kRates.at(random() % kRates.size());
  }
  for (const char* fault :
       {"interleaving", "late effect", "late visibility", "repeat", "lost answer"}) {
    per_mille_[fault] = 5 * kRates.at(random() % kRates.size());
  }
}

std::shared_ptr<Store> FlakyNetwork::connect() {
  return std::make_shared<Link>(*this);
}

void FlakyNetwork::heal() {
  is_healed_ = true;
  land_until(Seconds::max());
  veils_.clear();
}

bool FlakyNetwork::strikes(const std::string& fault) {
  if (is_healed_ || random_() % 1000 >= per_mille_.at(fault)) return false;
  ++counts_[fault];
  return true;
}

// From a few requests to longer than a reader retries.
Seconds FlakyNetwork::soon() {
  return runtime_.now() + Seconds(0.002) * (1 << (random_() % 12));
}

void FlakyNetwork::land_until(Seconds time) {
  while (!on_their_way_.empty() && on_their_way_.begin()->first <= time) {
    on_their_way_.extract(on_their_way_.begin()).mapped()();
  }
}

}  // namespace sparsesync::test
