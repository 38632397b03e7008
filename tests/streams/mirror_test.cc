#include "base/folder.h"
#include "format/keys.h"
#include "mirror/mirror_sync.h"
#include "stream/upload.h"
#include "support/faulty_disk.h"
#include "support/stream_fixture.h"

namespace sparsesync::test {
namespace {

using Names = std::vector<std::string>;

class Mirroring : public StreamFixture {
 protected:
  // Each version has a config.json that holds its number.
  void publish_with_config(bool full = false) {
    write_file(folder / "side/config.json", std::to_string(versions.size()));
    trainer.train(random, 0.01, "d");
    publish({.full = full, .side_files = folder / "side"});
  }

  Pulled pull(std::optional<std::uint64_t> version = std::nullopt, MirrorSyncOptions options = {}) {
    return MirrorSync(store, mirror, std::move(options)).pull(version, Deadline({}, runtime));
  }

  std::optional<std::uint64_t> claimed_version() {
    const std::string text = read_file(mirror / ".sparsesync/state.json");
    if (text.empty()) return std::nullopt;
    const std::optional<Claim> claim = parse_mirror_state(bytes_of(text), "the state").claim;
    return claim ? std::optional(claim->version) : std::nullopt;
  }

  void expect_mirror_holds(std::uint64_t version) {
    EXPECT_EQ(claimed_version(), version);
    EXPECT_EQ(Model::load(mirror), versions.at(version));
    EXPECT_EQ(read_file(mirror / "config.json"), std::to_string(version));
  }

  // Stops a pull from version `from` to `to` at each change to the disk in turn, and pulls again.
  // Returns the most that a second pull downloaded.
  std::uint64_t crash_everywhere(std::optional<std::uint64_t> from, std::uint64_t to,
                                 const MirrorSyncOptions& options = {}) {
    std::uint64_t most_bytes = 0;
    int crashes = 0;
    for (bool has_crashed = true; has_crashed; ++crashes) {
      SCOPED_TRACE(crashes);
      fs::remove_all(mirror);
      if (const FaultyDisk fast; from) pull(from);
      {
        FaultyDisk disk;
        disk.die_at(crashes / 4);
        fails<StoreError>("", [&] { pull(to, options); });
        has_crashed = disk.is_dead();
        if (crashes % 4 != 0) disk.lose_power(random);
      }
      if (const std::optional<std::uint64_t> claim = claimed_version()) expect_mirror_holds(*claim);
      const FaultyDisk fast;
      most_bytes = std::max(most_bytes, pull(to, options).info.bytes);
      expect_mirror_holds(to);
      EXPECT_EQ(list_folder(mirror), (Names{".sparsesync", "config.json", "model.safetensors"}));
      EXPECT_FALSE(fs::exists(mirror / ".sparsesync/journal"));
    }
    EXPECT_GT(crashes, 4 * 15);
    return most_bytes;
  }

  fs::path mirror = folder / "mirror";
};

TEST_F(Mirroring, IsPatchedInPlaceAndDownloadsEachSideFileOnce) {
  write_file(folder / "side/tokenizer.json", text_of(random_bytes(50'000, random)));
  publish_with_config();
  pull();
  const File::Stamp before = File(mirror / "model.safetensors", File::Mode::kRead).stamp();
  uplink->bytes_written = 0;
  publish_with_config();
  EXPECT_LT(uplink->bytes_written, 4000);
  EXPECT_LT(pull().info.bytes, 5000);
  EXPECT_EQ(File(mirror / "model.safetensors", File::Mode::kRead).stamp().inode, before.inode);
  expect_mirror_holds(1);
  EXPECT_FALSE(pull().has_written);
}

TEST_F(Mirroring, AKillOrPowerLossAtAnyWriteOfAPatchNeedsNoAnchor) {
  for (int version = 0; version < 3; ++version) publish_with_config();
  EXPECT_LT(crash_everywhere(0, 2), 8000);
}

TEST_F(Mirroring, AKillOrPowerLossAtAnyWriteOfAPatchTooLargeForAJournalIsRepaired) {
  for (int version = 0; version < 2; ++version) publish_with_config();
  crash_everywhere(0, 1, {.patch_bytes = 0});
}

TEST_F(Mirroring, AKillOrPowerLossAtAnyWriteOfTheFirstPullOrOfAChangeOfShapesIsRepaired) {
  publish_with_config();
  trainer.add("new", DType::kF16, {5}, random);
  publish_with_config(true);
  crash_everywhere(std::nullopt, 0);
  crash_everywhere(0, 1);
}

TEST_F(Mirroring, WhatSomethingElseDamagedOrRemovedIsRepaired) {
  for (int version = 0; version < 2; ++version) publish_with_config();
  const fs::path weights = mirror / "model.safetensors";
  const std::vector<std::function<void()>> mishaps = {
      [&] { stranger().save(weights); },
      [&] { fs::resize_file(weights, 1000); },
      [&] { fs::remove(weights); },
      [&] { write_file(mirror / "config.json", "edited"); },
      [&] { write_file(mirror / ".sparsesync/state.json", "torn"); },
      [&] { fs::remove_all(mirror / ".sparsesync"); }};
  pull();
  for (const auto& mishap : mishaps) {
    mishap();
    EXPECT_TRUE(pull().has_written);
    expect_mirror_holds(1);
  }
}

TEST_F(Mirroring, AMirrorThatCannotBeRepairedGivesUpItsClaim) {
  publish_with_config();
  pull();
  stranger().save(mirror / "model.safetensors");
  damage(objects()[0].key);
  EXPECT_FAILS(CorruptError, "damaged", pull());
  EXPECT_EQ(claimed_version(), std::nullopt);
}

TEST_F(Mirroring, ALinkedCopyOfAVersionIsAdoptedAndTheSharedFileNeverChanges) {
  for (int version = 0; version < 2; ++version) publish_with_config();
  versions[0].save(folder / "cache/weights");
  write_file(folder / "cache/config", "0");
  for (const bool is_symbolic : {true, false}) {
    fs::remove_all(mirror);
    write_file(mirror / "notes.txt", "mine");
    const auto how =
        is_symbolic ? fs::copy_options::create_symlinks : fs::copy_options::create_hard_links;
    fs::copy(folder / "cache/weights", mirror / "model.safetensors", how);
    fs::copy(folder / "cache/config", mirror / "config.json", how);
    EXPECT_LT(pull().info.bytes, 5000);
    expect_mirror_holds(1);
    EXPECT_EQ(Model::load(folder / "cache/weights"), versions[0]);
    EXPECT_EQ(read_file(folder / "cache/config"), "0");
    EXPECT_EQ(read_file(mirror / "notes.txt"), "mine");
  }
}

TEST_F(Mirroring, WeightsOrSideFilesThatTheStreamCannotGiveBackAreNotReplaced) {
  publish_with_config();
  stranger().save(mirror / "model.safetensors");
  EXPECT_FAILS(ConflictError, "no version that the stream keeps", pull());
  EXPECT_EQ(Model::load(mirror), stranger());
  publish_with_config();
  gc(1);
  versions[0].save(mirror / "model.safetensors");
  EXPECT_FAILS(ConflictError, "no version that the stream keeps", pull());
  fs::remove(mirror / "model.safetensors");
  write_file(mirror / "config.json", "mine");
  EXPECT_FAILS(ConflictError, "config.json", pull());
  EXPECT_EQ(list_folder(mirror), (Names{".sparsesync", "config.json"}));
}

TEST_F(Mirroring, ASideFileOutsideTheMirrorIsRefusedBeforeAnyWrite) {
  publish_with_config();
  StreamReader reader(store);
  Manifest manifest = *reader.require_head(Deadline());
  for (const char* name :
       {"../escaped.json", "/escaped.json", ".sparsesync", "model.safetensors"}) {
    manifest.side_files = upload_side_files(*store, {{name, {1}}}, {}, Deadline());
    store->put(keys::numbered(keys::kManifests, 0), make_record(manifest), Deadline());
    EXPECT_FAILS(CorruptError, "outside a mirror", pull());
  }
  EXPECT_EQ(list_folder(mirror), Names{".sparsesync"});
  EXPECT_FALSE(fs::exists(folder / "escaped.json"));
}

TEST_F(Mirroring, IsHeldStillForOneReaderWhileOthersMayReadIt) {
  publish_with_config();
  {
    MirrorSync holder(store, mirror, {});
    const HeldMirror held = holder.pull(std::nullopt, Deadline());
    EXPECT_FALSE(pull().has_written);
    publish_with_config();
    EXPECT_FAILS(TimeoutError, "release the mirror", pull());
    expect_mirror_holds(0);
  }
  pull();
  expect_mirror_holds(1);
}

TEST_F(Mirroring, TakesABaseInASubfolderButNotOneThatItWouldPatch) {
  publish();
  fs::create_directories(mirror / "base");
  trainer.save(mirror / "base/model.safetensors");
  EXPECT_TRUE(pull(0, {.base = mirror / "base"}).has_written);
  EXPECT_FAILS(ConflictError, "lies in the mirror", pull(0, {.base = mirror}));
  EXPECT_FAILS(ConflictError, "lies in the mirror",
               pull(0, {.base = mirror / "model.safetensors"}));
}

TEST_F(Mirroring, IsRefusedAtTheStartWithoutFlock) {
  publish_with_config();
  FaultyDisk disk;
  disk.refuse = [](std::string_view call) { return call == "flock" ? ENOSYS : 0; };
  EXPECT_FAILS(UnsupportedError, "lacks flock", pull());
  EXPECT_EQ(list_folder(mirror), Names{".sparsesync"});
}

}  // namespace
}  // namespace sparsesync::test
