#include "simulation/trainer.h"

#include "base/scope_exit.h"
#include "support/thread_group.h"

namespace sparsesync::test {

void SimulatedTrainer::start() {
  World& world = world_;
  if (world.one_in(2)) model_.copy_from(world.attempts.at(world.random() % world.attempts.size()));
  const int ranks = world.has_groups ? 1 + static_cast<int>(world.random() % 3) : 1;
  split_axis_ = world.random() % 2;
  const std::shared_ptr<Store> store = world.network.connect();
  const std::vector<std::shared_ptr<Group>> group = world.network.make_group(ranks);
  const CallOptions call = world.call();
  Split split;
  if (world.is_always_cut || (world.has_cuts && !world.one_in(3))) {
    const std::array<std::vector<int>, 5> ways = {{{2, 2}, {4, 2}, {2}, {1, 2}, {3}}};
    split.rules = {{"*", ways.at(world.random() % ways.size())}};
  }
  std::vector<std::unique_ptr<Publisher>> started(ranks);
  on_each_rank(ranks, [&](int rank) {
    PublisherOptions options = world.publisher_options;
    options.threads = 1;
    options.split = split;
    options.group = group[rank];
    started[rank] = std::make_unique<Publisher>(store, options, call);
  });
  publishers_ = std::move(started);
  ++world.tally["publisher starts"];
}

void SimulatedTrainer::step(bool may_be_async) {
  World& world = world_;
  if (publishers_.empty()) start();
  // A failure that is not asked for comes out of a later publish.
  if (world.one_in(4)) await_uploads();
  while (!uploads_.empty() && uploads_.front().pending->done() && !world.one_in(8)) take_result();

  if (!world.one_in(8)) model_.train(world.random, world.one_in(3) ? 1 : 0.01, "frozen");
  if (!world.has_busy_operator && world.one_in(3)) {
    Buffer& bytes = model_["b"].bytes;
    bytes = random_bytes(bytes.size(), world.random);
  }
  const std::size_t attempt = world.attempts.size();
  world.attempts.push_back(model_);
  const PublishOptions options{.metadata = fmt::format(R"({{"attempt":{}}})", attempt),
                               .full = world.one_in(40),
                               .call = world.call()};
  const bool is_async = may_be_async && world.has_async_publishes && !world.one_in(4);
  const int ranks = static_cast<int>(publishers_.size());
  on_each_rank(ranks, [&](int rank) {
    const std::shared_ptr<Target> weights = open_arrays(slice_of(model_, rank, ranks, split_axis_));
    if (is_async) {
      std::shared_ptr<PendingPublish> pending = publishers_[rank]->publish_async(*weights, options);
      if (ranks == 1 && !uploads_.empty() && !uploads_.back().pending->done()) {
        ++world.tally["versions encoded during an upload"];
      }
      uploads_.push_back({std::move(pending), attempt});
    } else {
      acknowledge(publishers_[rank]->publish(*weights, options), attempt,
                  ranks > 1 ? "versions by groups" : "versions by lone ranks");
    }
  });
}

void SimulatedTrainer::take_result() {
  const Upload upload = uploads_.front();
  // The wait may time out while an upload still waits for a rank that never began its own.
  const ScopeExit forgets([&] {
    if (upload.pending->done()) uploads_.pop_front();
  });
  acknowledge(upload.pending->result(), upload.attempt, "versions in the background");
}

void SimulatedTrainer::await_uploads() {
  while (!uploads_.empty()) take_result();
}

void SimulatedTrainer::stop() {
  publishers_.clear();
  uploads_.clear();
}

void SimulatedTrainer::acknowledge(const Report& report, std::size_t attempt, const char* kind) {
  require(world_.attempt_of(report.version) == attempt, "version {} is another's", report.version);
  const auto [entry, is_new] = world_.acknowledged.emplace(report.version, attempt);
  require(entry->second == attempt, "version {} came twice", report.version);
  if (!is_new) return;
  ++world_.tally["versions"];
  ++world_.tally[kind];
  world_.tally["anchors by cost"] += report.anchor_bytes != 0 ? 1 : 0;
}

}  // namespace sparsesync::test
