#include "sparsesync/store.h"

#include <gtest/gtest.h>
#include <sys/stat.h>

#include "base/folder.h"
#include "base/raw.h"
#include "sparsesync/publisher.h"
#include "sparsesync/subscriber.h"
#include "store/builtin.h"
#include "support/expect.h"
#include "support/faulty_disk.h"

namespace sparsesync::test {
namespace {

TEST(OpenStore, AnUnknownSchemeIsNamedWithoutTheRestOfItsUrl) {
  try {
    open_store("nowhere://user:secret@host/run");
    FAIL();
  } catch (const UnsupportedError& error) {
    const std::string_view message = error.what();
    EXPECT_TRUE(message.starts_with("no store is registered for 'nowhere://'. Pass a directory"));
    EXPECT_EQ(message.find("secret"), std::string_view::npos);
  }
}

TEST(OpenStore, ARegisteredSchemeGetsTheUrlAndOptions) {
  register_store("mine", [](const std::string& url, const StoreOptions& options) {
    return open_store("memory://" + url.substr(7) + options.at("suffix"));
  });
  EXPECT_EQ(open_store("mine://run", {{"suffix", "7"}})->name(), "memory://run7");
}

class DirectoryStore : public ::testing::Test {
 protected:
  void expect_a_stream_works() {
    Publisher(store).publish(*model.open());
    Model worker = Model::typical(1);
    Subscriber(store, worker.open()).sync();
    EXPECT_EQ(worker, model);
  }

  void lack(const std::set<std::string_view>& calls) {
    disk.refuse = [=](std::string_view call) { return calls.contains(call) ? ENOSYS : 0; };
  }

  TemporaryFolder folder;
  std::shared_ptr<Store> store = open_store(folder / "store");
  Model model = Model::typical();
  FaultyDisk disk;
};

TEST_F(DirectoryStore, SeesAFileThatNfsRemembersAsMissing) {
  disk.remembers_missing_files = true;
  store->put("a/1", {}, Deadline());
  EXPECT_FALSE(store->get("a/2", {}, Deadline()));
  write_file(folder / "store/a/2", "from another host");
  EXPECT_FALSE(File::open_if_present(folder / "store/a/2"));
  EXPECT_TRUE(store->get("a/2", {}, Deadline()));
}

TEST_F(DirectoryStore, WorksWithoutLinkAndFlock) {
  lack({"link", "flock"});
  expect_a_stream_works();
}

TEST_F(DirectoryStore, RefusesAtTheStartWithoutAnyWayToCreate) {
  lack({"link", "renameat2"});
  EXPECT_FAILS(UnsupportedError, "lacks both link and renameat2", Publisher{store});
}

TEST_F(DirectoryStore, RefusesAtTheStartWithoutRename) {
  lack({"rename"});
  EXPECT_FAILS(UnsupportedError, "lacks rename", Publisher{store});
}

TEST_F(DirectoryStore, RespectsTheUmask) {
  const mode_t before = ::umask(027);
  expect_a_stream_works();
  ::umask(before);
  for (const fs::directory_entry& entry : fs::recursive_directory_iterator(folder / "store")) {
    EXPECT_EQ(static_cast<int>(entry.status().permissions()), entry.is_directory() ? 0750 : 0640)
        << entry.path();
  }
}

TEST_F(DirectoryStore, AFullDiskOnTheSecondBucketLeavesNoVersionAndLosesNoChange) {
  Publisher publisher(store, {.bucket_bytes = 1024});
  publisher.publish(*model.open());
  const std::size_t objects = store->list("data", Deadline()).size();
  Random random(1);
  model.train(random, 0.03);
  int writes = 0;
  disk.refuse = [&](std::string_view call) {
    return call == "pwrite" && ++writes == 2 ? ENOSPC : 0;
  };
  EXPECT_FAILS(StoreError, "Free some space", publisher.publish(*model.open()));
  EXPECT_EQ(store->list("manifests", Deadline()).size(), 1);
  EXPECT_EQ(store->list("data", Deadline()).size(), objects);

  EXPECT_EQ(publisher.publish(*model.open()).version, 1);
  EXPECT_GE(store->list("data", Deadline()).size(), objects + 4);
  Model worker = Model::typical();
  Subscriber(store, worker.open()).sync();
  EXPECT_EQ(worker, model);
}

TEST_F(DirectoryStore, SweepsADeadWritersDraftAndNotALiveOnes) {
  write_file(folder / "store/.sparsesync-draft-0123456789abcdef", "half");
  const DraftFile live(folder / "store");
  live.file().write_at(0, bytes_of("half"));
  store->create("a", {}, Deadline());
  EXPECT_EQ(list_folder(folder / "store"),
            (std::vector<std::string>{live.file().path().filename(), "a"}));
}

TEST_F(DirectoryStore, AUsersOwnIndexFileIsNotReplaced) {
  write_file(folder / "store/index", "mine");
  EXPECT_FAILS(ConflictError, "would be replaced", Publisher{store});
  EXPECT_EQ(read_file(folder / "store/index"), "mine");
}

TEST(StoreUrl, MayHaveItsSchemeInAnyCase) {
  const std::shared_ptr<Store> store = open_store("memory://Run");
  EXPECT_EQ(open_store("MEMORY://Run"), store);
  EXPECT_NE(open_store("memory://run"), store);
  EXPECT_EQ(folder_of_store("File:///Run"), "/Run");
  register_store(
      "Own", [](const std::string& url, const StoreOptions&) { return make_memory_store(url); });
  EXPECT_EQ(open_store("OWN://Run")->name(), "own://Run");
}

}  // namespace
}  // namespace sparsesync::test
