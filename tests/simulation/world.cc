#include "simulation/world.h"

#include "base/json.h"
#include "format/keys.h"
#include "store/builtin.h"
#include "stream/objects.h"

namespace sparsesync::test {
namespace {

std::vector<std::string> keys_in(Store& store) {
  std::vector<std::string> all = {keys::kIndex};
  for (const char* folder :
       {keys::kManifests, keys::kAnchors, keys::kEpochs, keys::kData, keys::kMeta, keys::kSpans}) {
    for (const ObjectInfo& object : store.list(folder, Deadline())) all.push_back(object.key);
  }
  return all;
}

int gravity_of(const std::exception_ptr& failure) {
  try {
    if (failure) std::rethrow_exception(failure);
    return 0;
  } catch (const ConflictError&) {
    return 2;
  } catch (const UnsupportedError&) {
    return 4;
  } catch (const Error&) {
    return 1;
  } catch (const Killed&) {
    return 3;
  } catch (...) {
    return 4;
  }
}

}  // namespace

void on_each_rank(std::size_t ranks, const std::function<void(int)>& act) {
  if (ranks == 1) return act(0);
  std::exception_ptr gravest;
  std::vector<std::jthread> threads(ranks);
  for (std::size_t rank = 0; rank < ranks; ++rank) {
    threads[rank] = std::jthread([&, rank] {
      try {
        act(static_cast<int>(rank));
      } catch (...) {
        const std::exception_ptr failure = std::current_exception();
        if (gravity_of(failure) > gravity_of(gravest)) gravest = failure;
      }
    });
  }
  threads.clear();
  if (gravest) std::rethrow_exception(gravest);
}

World::World(std::uint64_t seed, const std::filesystem::path& saved_base)
    : random(seed),
      scheduler(std::make_shared<Scheduler>(seed)),
      truth(make_memory_store("the simulated store")),
      network(truth, *scheduler, random),
      publisher_options{.resume = true, .bucket_bytes = 1024, .runtime = scheduler} {
  if (one_in(3)) publisher_options.base = saved_base;
  if (publisher_options.base) publisher_options.upload_base = one_in(2);
  if (one_in(2)) publisher_options.keep = keep;
  if (one_in(4)) publisher_options.profile = Profile::kSliceable;
}

CallOptions World::call() {
  return {network.is_healed() || one_in(2) ? std::nullopt : std::optional(Seconds(10))};
}

std::size_t World::attempt_of(std::uint64_t version) {
  const std::optional<Buffer> frame =
      truth->get(keys::numbered(keys::kManifests, version), {0, UINT64_MAX}, Deadline());
  require(frame.has_value(), "version {} does not exist", version);
  // Only the base has no number.
  return Json::parse(parse_manifest(frame.value(), version, "it").metadata).value("attempt", 0U);
}

std::vector<Model*> World::histories_of(std::uint64_t version) {
  std::vector<Model*> found;
  for (auto [at, end] = taken_back.equal_range(version); at != end; ++at)
    found.push_back(&attempts.at(at->second));
  if (found.empty() || truth->get(keys::numbered(keys::kManifests, version), {}, Deadline()))
    found.push_back(&weights_of(version));
  return found;
}

void World::back_up() {
  backup.clear();
  for (const std::string& key : keys_in(*truth)) {
    if (std::optional<Buffer> bytes = truth->get(key, {0, UINT64_MAX}, Deadline()))
      backup[key] = std::move(*bytes);
  }
}

void World::restore(bool is_partial) {
  network.land_all();
  for (const std::uint64_t version : list_numbers(*truth, keys::kManifests, Deadline()))
    taken_back.emplace(version, attempt_of(version));
  for (const std::string& key : keys_in(*truth)) truth->remove(key, Deadline());
  for (const auto& [key, bytes] : backup) {
    const bool may_be_missing = !key.starts_with(keys::kManifests) && !key.starts_with(keys::kMeta);
    if (!(is_partial && may_be_missing && one_in(8))) truth->put(key, bytes, Deadline());
  }
  std::erase_if(acknowledged, [&](const auto& entry) {
    return !backup.contains(keys::numbered(keys::kManifests, entry.first)) ||
           attempt_of(entry.first) != entry.second;
  });
  was_restored = true;
  has_gaps = has_gaps || is_partial;
  ++tally[is_partial ? "partial copies" : "restores"];
}

Model simulated_base() {
  static const Model base = [] {
    Random random(0);
    return Model()
        .add("a", DType::kBF16, {40, 64}, random)
        .add("b", DType::kBF16, {2000}, random)
        .add("frozen", DType::kBF16, {600}, random)
        .add("router", DType::kF32, {16}, random)
        .add("steps", DType::kI64, {}, random);
  }();
  return base;
}

}  // namespace sparsesync::test
