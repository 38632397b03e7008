#include "stream/courier.h"

#include "base/fail.h"
#include "stream/stored_history.h"

namespace sparsesync {
namespace {

// One request's plans and downloads.
class Errand {
 public:
  Errand(const Request& request, StreamReader& reader, Fetcher& fetcher,
         const std::shared_ptr<const Source>& base, Work& work)
      : request_(request),
        reader_(reader),
        fetcher_(fetcher),
        work_(work),
        schema_(reader.schema(*request.target, work.deadline)),
        base_(base && request.may_use_base ? std::make_shared<const Base>(base, schema_) : nullptr),
        history_(reader, schema_, *request.target, request.live, base_.get(), work) {}

  // Each round that fails rules out one more payload, so the rounds are bounded.
  Delivery run() {
    const std::uint64_t target = request_.target->version;
    while (true) {
      const Plan plan = make_plan(*schema_, target, request_.tensors, request_.live, history_);
      const TensorDigests* digests = history_.at(target).digests;
      if (!plan.unreachable.empty() || digests == nullptr) {
        if (history_.search_harder()) continue;
        fail_unreachable(plan);
      }
      Delivery delivery{{schema_, *digests, plan.starts, base_}};
      if (plan.live_is_first_version) delivery.live_version = plan.first_version;
      if (request_.is_pipelined) {
        delivery.under_way = std::make_unique<Download>(fetcher_, work_.deadline);
      }
      if (load(plan, delivery)) return delivery;
    }
  }

 private:
  struct Stop {
    ManifestPtr manifest;
    PayloadRef payload;
  };

  bool load(const Plan& plan, Delivery& delivery) {
    std::vector<Stop> stops;
    for (std::uint64_t version = plan.first_version; version++ < request_.target->version;) {
      const ManifestPtr manifest = reader_.manifest(version, work_.deadline);
      stops.push_back({manifest, manifest->payload});
    }
    const std::size_t deltas = stops.size();
    if (plan.anchor) {
      stops.push_back(
          {reader_.manifest(*plan.anchor, work_.deadline), history_.anchor(*plan.anchor).value()});
    }
    std::set<Attempt> attempts;
    for (const Stop& stop : stops) attempts.insert(stop.payload.attempt);
    fetcher_.keep_only(attempts);
    for (std::size_t i = 0; i < stops.size(); ++i) {
      const Stop& stop = stops[i];
      const bool has_arrived = history_.tolerate(stop.payload.attempt, [&] {
        const auto delta = i < deltas ? std::optional(i) : std::nullopt;
        std::vector<bool> skipped = unwanted(plan, stop, delta);
        (delta ? delivery.chain.deltas.emplace_back() : delivery.chain.anchor) =
            delivery.under_way
                ? delivery.under_way->add(*stop.manifest, stop.payload, std::move(skipped))
                : download(fetcher_, *stop.manifest, stop.payload, std::move(skipped),
                           work_.deadline);
      });
      if (!has_arrived) return false;
    }
    return true;
  }

  // The tensors that have runs in a delta, or else in the anchor, which the plan does not need.
  std::vector<bool> unwanted(const Plan& plan, const Stop& stop, std::optional<std::size_t> delta) {
    if (request_.whole_buckets) return {};
    const auto table = reader_.table(*stop.manifest, stop.payload, work_.deadline);
    const TensorDigests* before = delta ? history_.at(stop.manifest->version - 1).digests : nullptr;
    std::vector<bool> skipped(schema_->size());
    for (std::size_t tensor = 0; tensor < skipped.size(); ++tensor) {
      skipped[tensor] = table->original_of(tensor) == tensor &&
                        (before == nullptr || (*before)[tensor] != table->digests[tensor]);
    }
    for (const std::size_t tensor : request_.tensors) {
      const Start& start = plan.starts[tensor];
      if (delta ? start.first_delta <= *delta : start.origin == Origin::kAnchor) {
        skipped[table->original_of(tensor)] = false;
      }
    }
    return skipped;
  }

  [[noreturn]] void fail_unreachable(const Plan& plan) const {
    history_.rethrow_any_fault();
    fail<MismatchError>(
        "{}: {} has no anchor for version {}, and nothing here matches {} in any version. Pass the "
        "checkpoint that it started from as the base (--base), here or to 'sparsesync anchor'.",
        base_ ? "wrong base" : "no base", quote(reader_.store().name()), request_.target->version,
        quote_some(schema_->names(plan.unreachable)));
  }

  const Request& request_;
  StreamReader& reader_;
  Fetcher& fetcher_;
  Work& work_;
  std::shared_ptr<const Schema> schema_;
  std::shared_ptr<const Base> base_;
  StoredHistory history_;
};

}  // namespace

Courier::Courier(std::shared_ptr<Store> store, const std::optional<fs::path>& base,
                 std::optional<fs::path> spool_folder)
    : reader_(std::move(store)),
      fetcher_(reader_, std::move(spool_folder)),
      base_(base ? open_checkpoint(*base) : nullptr) {}

Delivery Courier::fetch(const Request& request, Work& work) {
  return Errand(request, reader_, fetcher_, base_, work).run();
}

Chain Courier::fetch_all(ManifestPtr target, Work& work) {
  std::vector<std::size_t> tensors = reader_.schema(*target, work.deadline)->all();
  return fetch({std::move(target), std::move(tensors)}, work).chain;
}

void Courier::finish(std::uint64_t version) {
  fetcher_.keep_only({});
  fetcher_.forget_early_up_to(version);
  reader_.keep_only(version);
}

}  // namespace sparsesync
