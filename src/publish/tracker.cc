#include "sparsesync/tracker.h"

#include <algorithm>

#include "backend/backend.h"
#include "backend/snapshot.h"
#include "base/fail.h"
#include "model/names.h"
#include "publish/tracked_cast.h"
#include "publish/tracker_access.h"

namespace sparsesync {

class Tracker::Impl {
 public:
  explicit Impl(int threads) : threads_(threads) { require_thread_count(threads); }

  void begin_step(Source& weights, const CallOptions& call) {
    run_locked(call, [&](CallContext& context) {
      before_.reset();
      if (!log.scope()) return;
      auto before = std::make_unique<Copy>(log.scope());
      const Schema& schema = before->scope->schema;
      before->parts = parts_of(weights);
      for (Part& part : before->parts) {
        part.partner =
            before->cells.admit(schema[part.tensor], part.box, device_of(weights, part.shard));
      }
      read_parts({weights, schema, "copying the weights", &before->cells, false}, before->parts,
                 context);
      before_ = std::move(before);
    });
  }

  void end_step(Source& weights, const CallOptions& call) {
    run_locked(call, [&](CallContext& context) {
      const std::unique_ptr<Copy> before = std::move(before_);
      if (!before || before->scope != log.scope()) return;
      std::vector<Part> parts = parts_of(weights);
      const auto is_same = [](const Part& a, const Part& b) {
        return a.tensor == b.tensor && a.box == b.box;
      };
      if (!std::ranges::equal(parts, before->parts, is_same)) {
        fail<std::invalid_argument>("a step must end with the tensors that it began with");
      }
      for (std::size_t i = 0; i < parts.size(); ++i) parts[i].partner = before->parts[i].partner;
      note_parts({before->cells.arrays(), weights, log}, parts, context);
    });
  }

  void cast(Source& master, Target& working, const CallOptions& call) {
    run_locked(call, [&](CallContext& context) {
      if (log.scope()) {
        choose_names(working, log.scope()->schema);
        choose_names(master, log.scope()->schema);
      }
      working.refresh();
      cast_and_note(master, working, log, context);
    });
  }

  ChangeLog log;

 private:
  struct Copy {
    explicit Copy(std::shared_ptr<const ChangeLog::Scope> of) : scope(std::move(of)) {}

    std::shared_ptr<const ChangeLog::Scope> scope;
    std::vector<Part> parts;
    Snapshot cells{{.prefers_devices = true, .coverage = Coverage::kPart}};
  };

  void run_locked(const CallOptions& call, const std::function<void(CallContext&)>& act) {
    const BusMeter meter;
    CallContext context(threads_, Deadline(call));
    const CallLock lock(log.mutex, context.deadline);
    act(context);
    log.device_use += meter.use();
  }

  [[nodiscard]] std::vector<Part> parts_of(Source& weights) const {
    if (weights.is_one_pass()) {
      fail<UnsupportedError>(
          "a step reads the weights twice, so they cannot come from an iterator.");
    }
    choose_names(weights, log.scope()->schema);
    return cut_parts(log.scope()->parts_of(with_names_of(log.scope()->schema, weights.shards())),
                     log.scope()->cuts.get());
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
  const CallLock lock(impl_->log.mutex, Deadline());
  return impl_->log.bytes();
}

std::vector<std::string> Tracker::missed() const {
  const CallLock lock(impl_->log.mutex, Deadline());
  return impl_->log.missed;
}

ChangeLog& TrackerAccess::log_of(const Tracker& tracker) {
  return tracker.impl_->log;
}

}  // namespace sparsesync
