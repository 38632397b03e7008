#include "simulation/simulation.h"

#include <gtest/gtest.h>

#include <cstdlib>

namespace sparsesync::test {
namespace {

std::uint64_t setting(const char* name, std::uint64_t otherwise) {
  const char* text = ::secure_getenv(name);
  return text == nullptr ? otherwise : std::stoull(text);
}

class Simulation : public ::testing::Test {
 protected:
  Simulation() { simulated_base().save(base); }

  TemporaryFolder folder;
  std::filesystem::path base = folder / "base.safetensors";
};

TEST_F(Simulation, GuaranteesHoldThroughFaultsAndEveryoneConvergesAfterThem) {
  const std::uint64_t first = setting("SPARSESYNC_FIRST_SEED", 0);
  const std::uint64_t seeds = setting("SPARSESYNC_SEEDS", 100);
  Tally total;
  for (std::uint64_t seed = first; seed < first + seeds; ++seed) {
    try {
      for (const auto& [event, count] : simulate(seed, base)) total[event] += count;
    } catch (const std::exception& error) {
      FAIL() << "seed " << seed << ": " << error.what();
    }
  }
  if (seeds > 100) {
    for (const auto& [event, count] : total) std::cout << event << ": " << count << "\n";
  }
  if (seeds < 50) return;
  // A simulation in which nothing gets done, or nothing goes wrong, would pass too.
  EXPECT_EQ(total.size(), 35);
  for (const auto& [event, count] : total) EXPECT_GT(count, 0) << event;
  EXPECT_GT(total["versions"], 15 * seeds);
  EXPECT_GT(total["updates"], 15 * seeds);
}

TEST_F(Simulation, ASeedRepeatsExactly) {
  EXPECT_EQ(simulate(7, base), simulate(7, base));
  EXPECT_NE(simulate(7, base), simulate(8, base));
}

}  // namespace
}  // namespace sparsesync::test
