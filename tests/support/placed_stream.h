#pragma once

#include "base/raw.h"
#include "sparsesync/sparsesync.h"
#include "store/builtin.h"
#include "support/expect.h"
#include "support/hooked_store.h"
#include "support/placed.h"
#include "tensor/dtype.h"

namespace sparsesync::test {

// Moves cells as an optimizer does: small weights more often and further than large ones. A share
// of one moves every cell.
inline void nudge(Model& model, Random& random, double share) {
  if (share == 0) return;
  model.train(random, share);
  for (auto& [name, tensor] : model.tensors()) {
    const CellFormat format = cell_format(tensor.dtype);
    if (format.exponent_mask == 0 || tensor.bytes.empty()) continue;
    const std::size_t cells = tensor.bytes.size() / format.bytes;
    for (auto left = static_cast<std::size_t>(share * static_cast<double>(cells)); left > 0;
         --left) {
      std::uint8_t* cell = &tensor.bytes[random() % cells * format.bytes];
      std::uint64_t bits = 0;
      std::memcpy(&bits, cell, format.bytes);
      const std::uint64_t exponent = bits >> format.exponent_shift & format.exponent_mask;
      if (exponent + 8 < format.exponent_mask / 2U) cell[0] += 2 + random() % 9;
    }
  }
}

// The buckets and tables of a stream, oldest first.
inline std::vector<Buffer> data_in(Store& store) {
  std::vector<Buffer> found;
  for (const ObjectInfo& object : store.list("data", Deadline())) {
    found.push_back(store.get(object.key, {0, object.bytes}, Deadline()).value());
  }
  return found;
}

struct PlacedTrainer {
  PlacedTrainer(Model start, Where where, const PublisherOptions& options = {})
      : model(std::move(start)),
        placed(model, where),
        tracker(options.tracker),
        publisher(link, options) {}

  // Changes the weights as the tracker, if there is one, watches.
  void step(double share = 0.01) {
    if (tracker) tracker->begin_step(*placed.target());
    nudge(model, random, share);
    placed.push();
    if (tracker) tracker->end_step(*placed.target());
  }
  Report publish() { return publisher.publish(*placed.target()); }

  std::shared_ptr<Store> store = make_memory_store("the store");
  std::shared_ptr<HookedStore> link = std::make_shared<HookedStore>(store);
  Random random{5};
  Model model;
  Placed placed;
  std::shared_ptr<Tracker> tracker;
  Publisher publisher;
};

struct PlacedWorker {
  PlacedWorker(const std::shared_ptr<Store>& store, Model start, Where where,
               SubscriberOptions options = {})
      : model(std::move(start)),
        placed(model, where),
        subscriber(store, placed.target(), std::move(options)) {}

  const Model& holds() {
    placed.pull();
    return model;
  }

  Model model;
  Placed placed;
  Subscriber subscriber;
};

}  // namespace sparsesync::test
