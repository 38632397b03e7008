#include <sys/resource.h>

#include <cstdlib>

#include "support/placed_stream.h"

// The emulated driver is worth something only if it catches what a GPU would punish.
namespace sparsesync::test {
namespace {

// A diff and an apply, which reach every barrier.
bool agrees_with_the_host(std::uint64_t seed) {
  emulator::reseed(seed);
  Random random(seed);
  Model old;
  old.add("w", DType::kBF16, {60, 500}, random);
  Model next = old;
  nudge(next, random, 0.05);
  const Buffer delta = diff(*old.open(), *next.open());
  Placed before(old, kOnDevice);
  const Placed after(next, kOnDevice);
  try {
    if (diff(*before.target(), *after.target()) != delta) return false;
    sparsesync::apply(*before.target(), delta);
  } catch (const std::exception&) {
    return false;
  }
  before.pull();
  return old == next;
}

// A fault may also crash or hang, so this runs in a process of its own.
[[noreturn]] void exit_with_verdict(const emulator::Settings& faults) {
  const rlimit processor_seconds{4, 4};
  if (!faults.skipped_barrier.empty()) ::setrlimit(RLIMIT_CPU, &processor_seconds);
  const EmulatorSettings planted(faults);
  std::_Exit(agrees_with_the_host(1) && agrees_with_the_host(2) && agrees_with_the_host(3) ? 0 : 1);
}

bool is_caught(int status) {
  return !::testing::ExitedWithCode(0)(status);
}

TEST(PlantedFaultDeathTest, EachBarrierThatIsTakenOutIsCaught) {
  ASSERT_TRUE(agrees_with_the_host(0));
  EXPECT_EXIT(exit_with_verdict({}), ::testing::ExitedWithCode(0), "");
  const std::set<std::string>& barriers = emulator::barriers_reached();
  EXPECT_EQ(barriers.size(), 17);
  for (const std::string& barrier : barriers) {
    EXPECT_EXIT(exit_with_verdict({.skipped_barrier = barrier}), is_caught, "") << barrier;
  }
}

TEST(PlantedFaultDeathTest, AMissingWaitBetweenStreamsIsCaught) {
  ASSERT_TRUE(agrees_with_the_host(0));
  EXPECT_EXIT(exit_with_verdict({.ignores_events = true}), ::testing::ExitedWithCode(1), "");
}

TEST(PlantedFaultDeathTest, AReadOfOneCellPastABufferIsCaught) {
  Random random(1);
  Model model;
  const Placed placed(model.add("w", DType::kBF16, {999}, random), kOnDevice);
  DeviceShard longer = placed.shards()[0];
  longer.shard.view.shape = {1000};
  longer.shard.shape.reset();
  EXPECT_DEATH(digest(*open_device_arrays({longer})), "outside every allocation");
}

TEST(PlantedFaultDeathTest, EachSideTouchingTheOthersMemoryIsCaught) {
  Model model = Model::typical();
  const Placed placed(model, kOnDevice);
  EXPECT_DEATH(digest(*open_arrays({placed.shards()[0].shard})), "");
  EXPECT_DEATH(digest(*open_device_arrays({{model.shards()[0], 0}})), "not pinned");
  EXPECT_DEATH(digest(*open_device_arrays({{placed.shards()[0].shard, 1}})), "another device");
}

}  // namespace
}  // namespace sparsesync::test
