// Writes the golden files into an empty folder. Those of a released format are never written again.

#include "base/fail.h"
#include "base/folder.h"
#include "base/json.h"
#include "delta/delta_file.h"
#include "delta/update_builder.h"
#include "maintain/stream_admin.h"
#include "mirror/journal.h"
#include "mirror/mirror_sync.h"
#include "sparsesync/publisher.h"
#include "support/model.h"
#include "support/thread_group.h"

namespace sparsesync::test {
namespace {

Model first_model(Random& random) {
  Model model;
  for (std::size_t code = 0; code < kDTypeCount; ++code) {
    const auto dtype = static_cast<DType>(code);
    model.add(fmt::format("dtype.{}", dtype_name(dtype)), dtype, {4, 24}, random);
  }
  model.add("embed", DType::kBF16, {48, 64}, random).add("head", DType::kBF16, {48, 64}, random);
  model.add("adapter", DType::kF32, {300}, random).add("noise", DType::kU8, {40}, random);
  model.add("scalar", DType::kI64, {}, random).add("empty", DType::kF16, {0, 3}, random);
  model.add("flattened", DType::kF4, {2, 3}, random).add("重み", DType::kF16, {2, 2, 2}, random);
  model.add("two_tiles", DType::kU8, {3, 44'000}, random)["two_tiles"].bytes.assign(132'000, 0);
  model["head"] = model["embed"];
  return model;
}

Model next_model(Model model, Random& random) {
  const Tensor tiles = model["two_tiles"];
  model.train(random, 0.04);
  model["head"] = model["embed"];
  model["two_tiles"] = tiles;
  for (int i = 0; i < 20; ++i) ++model["two_tiles"].bytes[random() % tiles.bytes.size()];
  for (std::size_t i = 0; i < 300; ++i) model["adapter"].bytes[4 * i] += 1 + random() % 100;
  model["noise"].bytes = random_bytes(40, random);
  // Mostly small weights change, so that the encoder sorts them into classes.
  for (std::size_t i = 0; i < model["embed"].bytes.size(); i += 2) {
    const int exponent = load<std::uint16_t>(&model["embed"].bytes[i]) >> 7 & 0xFF;
    if (random() % (1 << std::clamp(2 * (exponent - 117), 0, 9)) != 0) continue;
    model["head"].bytes[i] = model["embed"].bytes[i] += 1 + random() % 2;
  }
  return model;
}

// As ranks would write it: each a part of the columns of every matrix.
void publish_from_ranks(const std::shared_ptr<Store>& store, Model next, int ranks,
                        Profile profile) {
  run_ranks(ranks, [&](const std::shared_ptr<Group>& group) {
    Publisher(store, {.resume = true, .profile = profile, .bucket_bytes = 1024, .group = group})
        .publish(*open_arrays(columns_of(next, *group)));
  });
}

// A mirror that was killed halfway from version 0 to version 1.
void leave_mirror_in_mid_patch(const std::shared_ptr<Store>& store, const fs::path& folder,
                               const Buffer& delta) {
  MirrorSync(store, folder, {}).pull(0, Deadline());
  MirrorFolder mirror(folder);
  if (mirror.try_lock(File::Lock::kExclusive)) mirror.drop_claim();
  Checkpoint weights(folder, File::Mode::kUpdate);
  const std::shared_ptr<const Payloads> payloads = read_delta({delta}, "the delta");
  CallContext context(1, Deadline());
  const PendingWrite write =
      build_update(weights, chain_of({payloads}, nullptr), std::nullopt, context);
  const std::span<const BlockPatch> patches = write.patch().on_host();
  write_journal(File(MirrorFolder::private_folder(folder) / "journal", File::Mode::kCreateNew),
                patches);
  weights.write(patches.first(patches.size() / 2), Direction::kForward);
}

void write_golden(const fs::path& folder) {
  Random random(1);
  std::vector<Model> versions = {first_model(random)};
  while (versions.size() < 4) versions.push_back(next_model(versions.back(), random));
  Json digests = Json::array();
  for (Model& version : versions) digests.push_back(digest(*version.open()));
  write_file(folder / "digests.json", digests.dump(2) + "\n");

  const TemporaryFolder side;
  write_file(side / "config.json", "{\"golden\": true}\n");
  const std::shared_ptr<Store> store = open_store(folder / "stream");
  Publisher publisher(store);
  publisher.publish(*versions[0].open(), {.side_files = side.path()});
  publisher.publish(*versions[1].open(), {.metadata = R"({"step":1})"});
  publish_from_ranks(store, versions[2], 3, Profile::kSmallest);
  publish_from_ranks(store, versions[3], 2, Profile::kSliceable);
  StreamAdmin(store).anchor(2);

  const Buffer delta = diff(*versions[0].open(), *versions[1].open());
  write_file(folder / "smallest.delta", text_of(delta));
  write_file(folder / "sliceable.delta",
             text_of(diff(*versions[0].open(), *versions[1].open(), {Profile::kSliceable})));
  leave_mirror_in_mid_patch(store, folder / "mirror", delta);
}

}  // namespace
}  // namespace sparsesync::test

int main(int argc, char** argv) {  // NOLINT(bugprone-exception-escape)
  if (argc != 2 || sparsesync::is_present(std::filesystem::path(argv[1]) / "stream")) return 2;
  sparsesync::test::write_golden(argv[1]);
}
