#include "sparsesync/tracker.h"

#include <variant>

#include "base/fail.h"
#include "base/memory.h"
#include "delta/tracked_cast.h"
#include "tensor/arrays.h"

namespace sparsesync {

class Tracker::Impl {
 public:
  explicit Impl(int threads) : threads_(threads) { require_thread_count(threads); }

  void begin_step(Source& weights, const CallOptions& call) {
    Work work(threads_, Deadline(call));
    const Turnstile::Turn turn(log.turnstile, work.deadline);
    before_.reset();
    if (!log.scope()) return;
    auto before = std::make_unique<Copy>(Copy{log.scope()});
    const std::vector<Part> parts = parts_of(weights);
    const Portion live(weights, before->scope->schema, parts);
    // Pages of its own, so that the system gets them back when the step ends.
    before->memory = allocate_pages(bytes_in(live.shards()) + 1);
    std::uint8_t* next = before->memory.get();
    for (const ShardInfo& shard : live.shards()) {
      before->arrays.add(shard, std::exchange(next, next + bytes_in({&shard, 1})));
    }
    map_chunks(
        before->scope->schema, parts, work, "copying the weights",
        [&](const Chunk& chunk) {
          thread_local Buffer scratch;
          before->arrays.overwrite(chunk.part, chunk.box,
                                   live.read(chunk.part, chunk.box, scratch));
          return std::monostate();
        },
        [](const Chunk&, std::monostate) {});
    before_ = std::move(before);
  }

  void end_step(Source& weights, const CallOptions& call) {
    Work work(threads_, Deadline(call));
    const Turnstile::Turn turn(log.turnstile, work.deadline);
    const std::unique_ptr<Copy> before = std::move(before_);
    if (!before || before->scope != log.scope()) return;
    const std::vector<Part> parts = parts_of(weights);
    const Portion live(weights, before->scope->schema, parts);
    if (live.shards() != before->arrays.shards()) {
      fail<std::invalid_argument>("a step must end with the tensors that it began with");
    }
    map_chunks(
        before->scope->schema, parts, work, "comparing the weights",
        [&](const Chunk& chunk) {
          thread_local Buffer old_scratch;
          thread_local Buffer new_scratch;
          return log.compare(chunk, before->arrays.read(chunk.part, chunk.box, old_scratch),
                             live.read(chunk.part, chunk.box, new_scratch));
        },
        [&](const Chunk& chunk, std::optional<BlockPatch>& entry) {
          log.keep(chunk, std::move(entry));
        });
  }

  void cast(Source& master, Target& working, const CallOptions& call) {
    Work work(threads_, Deadline(call));
    const Turnstile::Turn turn(log.turnstile, work.deadline);
    if (log.scope()) {
      choose_names(working, log.scope()->schema);
      choose_names(master, log.scope()->schema);
    }
    working.refresh();
    cast_and_note(master, working, log, work);
  }

  ChangeLog log;

 private:
  struct Copy {
    std::shared_ptr<const ChangeLog::Scope> scope;
    std::shared_ptr<std::uint8_t> memory;
    Arrays arrays{std::vector<Shard>()};
  };

  [[nodiscard]] std::vector<Part> parts_of(Source& weights) const {
    if (weights.is_one_pass()) {
      fail<UnsupportedError>(
          "a step reads the weights twice, so they cannot come from an iterator.");
    }
    choose_names(weights, log.scope()->schema);
    return log.scope()->parts_of(weights.shards());
  }

  int threads_;
  std::unique_ptr<Copy> before_;
};

Tracker::Tracker(int threads) : impl_(std::make_unique<Impl>(threads)) {}
Tracker::~Tracker() = default;

void Tracker::begin_step(Source& weights, const CallOptions& call) {
  impl_->begin_step(weights, call);
}

void Tracker::end_step(Source& weights, const CallOptions& call) {
  impl_->end_step(weights, call);
}

void Tracker::cast(Source& master, Target& working, const CallOptions& call) {
  impl_->cast(master, working, call);
}

std::uint64_t Tracker::bytes() const {
  const Turnstile::Turn turn(log().turnstile, Deadline());
  return log().bytes();
}

std::vector<std::string> Tracker::missed() const {
  const Turnstile::Turn turn(log().turnstile, Deadline());
  return log().missed;
}

ChangeLog& Tracker::log() const {
  return impl_->log;
}

}  // namespace sparsesync
