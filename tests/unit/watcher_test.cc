#include "checkpoint/watcher.h"

#include <gtest/gtest.h>

#include <fstream>

#include "support/model.h"

namespace sparsesync::test {
namespace {

using Names = std::vector<std::string>;

class Watcher : public ::testing::Test {
 protected:
  // Each save gets a later time, however coarse the file system's clock is.
  void save(const std::string& file, const char* tensor = "w") {
    Model().add(tensor, DType::kBF16, {64}, random).save(folder / file);
    fs::last_write_time(folder / file,
                        fs::file_time_type::clock::now() + std::chrono::seconds(++saves));
  }

  // What it offers in ten seconds.
  Names watch() {
    Names offered;
    for (int poll = 0; poll < 10; ++poll) {
      const std::optional<std::string> ready = watcher.poll(now += Seconds(1));
      if (!ready) continue;
      offered.push_back(*ready);
      watcher.mark_published(*ready);
    }
    return offered;
  }

  Random random{1};
  int saves = 0;
  Seconds now{0};
  TemporaryFolder folder;
  CheckpointWatcher watcher{folder.path(), Seconds(2)};
};

TEST_F(Watcher, OffersEachCheckpointOnceInNaturalOrder) {
  for (const char* name : {"step-10", "step-9", "step-100", "tmp-step-101", ".step-102"}) {
    save(std::string(name) + "/model.safetensors");
  }
  write_file(folder / "logs/events", "");
  EXPECT_EQ(watch(), (Names{"step-9", "step-10", "step-100"}));
  save("step-200.safetensors");
  EXPECT_EQ(watch(), Names{"step-200.safetensors"});
}

TEST_F(Watcher, SkipsLinksToItsOtherEntriesAndFindsVerlsWeights) {
  for (const char* step : {"step_8", "step_9"}) {
    save(std::string(step) + "/actor/huggingface/model.safetensors");
    save(std::string(step) + "/critic/huggingface/model.safetensors");
  }
  fs::create_directory_symlink("step_8", folder / "best");
  fs::create_directory_symlink(folder / "step_9/", folder / "latest");
  EXPECT_EQ(watch(), (Names{"step_8/actor/huggingface", "step_9/actor/huggingface"}));
  save(".hidden/model.safetensors");
  fs::create_directory_symlink(".hidden", folder / "current");
  EXPECT_EQ(watch(), Names{"current"});
}

TEST_F(Watcher, WaitsForAFileThatIsCutShortOrAShardThatIsMissing) {
  save("1/model-00001-of-00002.safetensors", "a");
  EXPECT_EQ(watch(), Names{});
  save("1/model-00002-of-00002.safetensors", "b");
  fs::resize_file(folder / "1/model-00002-of-00002.safetensors", 150);
  EXPECT_EQ(watch(), Names{});
  save("1/model-00002-of-00002.safetensors", "b");
  EXPECT_EQ(watcher.poll(now), std::nullopt);
  EXPECT_EQ(watch(), Names{"1"});
}

TEST_F(Watcher, WaitsForAFileOfFullSizeThatItsWriterStillHasOpen) {
  save("1/model.safetensors");
  save("2/model.safetensors");
  std::fstream writer(folder / "1/model.safetensors", std::ios::in | std::ios::out);
  EXPECT_EQ(watch(), Names{});
  writer.close();
  EXPECT_EQ(watch(), (Names{"1", "2"}));
}

TEST_F(Watcher, PassesOverAnAbandonedCheckpointForGood) {
  save("1/model-00001-of-00002.safetensors", "a");
  save("2/model.safetensors");
  EXPECT_EQ(watch(), Names{"2"});
  save("1/model-00002-of-00002.safetensors", "b");
  EXPECT_EQ(watch(), Names{});
}

TEST_F(Watcher, AFolderThatIsSavedOverIsOfferedOnlyWhenEveryShardIsNew) {
  save("model-00001-of-00002.safetensors", "a");
  save("model-00002-of-00002.safetensors", "b");
  EXPECT_EQ(watch(), Names{"."});
  save("model-00001-of-00002.safetensors", "a");
  EXPECT_EQ(watch(), Names{});
  save("model-00002-of-00002.safetensors", "b");
  EXPECT_EQ(watch(), Names{"."});
}

TEST_F(Watcher, GoesOnAfterARestartAndFollowsATrainerThatWentBack) {
  for (const char* name : {"1", "2", "3"}) save(std::string(name) + "/model.safetensors");
  watcher.skip({{"2", saved_at_ns(Checkpoint(folder / "2"))}, {"3", 0}}, now);
  EXPECT_EQ(watch(), Names{"3"});
  save("2/model.safetensors");
  EXPECT_EQ(watch(), Names{"2"});
}

TEST_F(Watcher, AfterARestartTakesWhatWasSavedMeanwhileAndNothingStale) {
  for (const char* name : {"1", "2", "3", "4"}) save(std::string(name) + "/model.safetensors");
  std::set<Save> published;
  for (const char* name : {"1", "2", "3", "4"})
    published.insert({name, saved_at_ns(Checkpoint(folder / name))});
  save("2/model.safetensors");
  watcher.skip(published, now);
  EXPECT_EQ(watch(), Names{"2"});
}

TEST_F(Watcher, TimeOrdersNamesThatAreNotOfOneSeries) {
  for (const char* name : {"sft", "step-10", "step-9", "final"}) {
    save(std::string(name) + "/model.safetensors");
  }
  EXPECT_EQ(watch(), (Names{"sft", "step-9", "step-10", "final"}));
}

}  // namespace
}  // namespace sparsesync::test
