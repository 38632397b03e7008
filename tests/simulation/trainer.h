#pragma once

#include "simulation/world.h"

namespace sparsesync::test {

// A training job, of one rank or several.
class SimulatedTrainer {
 public:
  explicit SimulatedTrainer(World& world) : world_(world) {}

  // Takes a training step and publishes it, after starting a publisher if there is none.
  void step(bool may_be_async = true);
  // Waits for the uploads that are under way, and throws the first failure.
  void await_uploads();
  // Ends the publisher, as the end of its process would.
  void stop();

  [[nodiscard]] const Model& model() const { return model_; }

 private:
  struct Upload {
    std::shared_ptr<PendingPublish> pending;
    std::size_t attempt = 0;
  };

  void start();
  void take_result();
  void acknowledge(const Report& report, std::size_t attempt, const char* kind);

  World& world_;
  Model model_ = simulated_base();
  std::size_t split_axis_ = 0;
  std::vector<std::unique_ptr<Publisher>> publishers_;
  std::deque<Upload> uploads_;
};

}  // namespace sparsesync::test
