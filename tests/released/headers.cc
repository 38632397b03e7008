// Uses all that the headers of release 0.1.0 declare. test_released.py compiles it, and links
// nothing. Add to it at a release, and never change what is here.

#include <concepts>
#include <type_traits>
#include <utility>

#include "sparsesync/bytes.h"
#include "sparsesync/delta.h"
#include "sparsesync/error.h"
#include "sparsesync/group.h"
#include "sparsesync/publisher.h"
#include "sparsesync/runtime.h"
#include "sparsesync/sparsesync.h"
#include "sparsesync/store.h"
#include "sparsesync/subscriber.h"
#include "sparsesync/tensor.h"
#include "sparsesync/tracker.h"
#include "sparsesync/weights.h"

namespace released {

using namespace sparsesync;
using std::optional;
using std::shared_ptr;
using std::size_t;
using std::string;
using std::string_view;
using std::uint64_t;
using std::vector;
using std::filesystem::path;

static_assert(std::same_as<Bytes, std::span<const std::uint8_t>>);
static_assert(std::same_as<Buffer, vector<std::uint8_t>>);
static_assert(std::same_as<Shape, vector<std::int64_t>>);
static_assert(std::same_as<Seconds, std::chrono::duration<double>>);
static_assert(std::same_as<StoreOptions, std::map<string, string>>);
static_assert(std::same_as<StoreFactory,
                           std::function<shared_ptr<Store>(const string&, const StoreOptions&)>>);

// Enumerations.

template <typename... Values>
constexpr bool count_from_zero(Values... values) {
  int next = 0;
  return ((static_cast<int>(values) == next++) && ...);
}

static_assert(count_from_zero(Profile::kSmallest, Profile::kSliceable));
static_assert(count_from_zero(Direction::kForward, Direction::kBackward));
static_assert(count_from_zero(DType::kBool, DType::kU8, DType::kI8, DType::kU16, DType::kI16,
                              DType::kU32, DType::kI32, DType::kU64, DType::kI64, DType::kF16,
                              DType::kBF16, DType::kF32, DType::kF64, DType::kC64, DType::kF8E4M3,
                              DType::kF8E5M2, DType::kF8E4M3Fnuz, DType::kF8E5M2Fnuz,
                              DType::kF8E8M0, DType::kF6E2M3, DType::kF6E3M2, DType::kF4));

// Errors.

template <typename Base, typename... Kinds>
constexpr bool kAreKindsOf = ((std::derived_from<Kinds, Base> &&
                               std::constructible_from<Kinds, string>)&&...);

static_assert(kAreKindsOf<std::runtime_error, Error>);
static_assert(kAreKindsOf<Error, CorruptError, MismatchError, ConflictError, NotFoundError,
                          StoreError, TimeoutError, UnsupportedError>);

// Structs. The types hold the fields' places, and the designators their names and order, so a new
// field can come only at the end.

template <typename Field>
struct Exactly {
  template <std::same_as<Field> Wanted>
  operator Wanted() const;
};

template <typename... Fields, typename Struct>
void begins_with(const Struct& /*designated*/) {
  static_assert(requires { Struct{Exactly<Fields>()...}; });
  static_assert(std::copyable<Struct> && std::default_initializable<Struct>);
}

void use_structs() {
  begins_with<Shape, Shape>(Box{.offset = {}, .extent = {}});
  begins_with<void*, DType, Shape, Shape, bool>(
      TensorView{.data = {}, .dtype = {}, .shape = {}, .byte_strides = {}, .writable = {}});
  begins_with<string, TensorView, optional<Shape>, Shape>(
      Shard{.name = {}, .view = {}, .shape = {}, .offset = {}});
  begins_with<string, DType, Shape, Box, bool, optional<size_t>, bool>(ShardInfo{.name = {},
                                                                                 .dtype = {},
                                                                                 .shape = {},
                                                                                 .box = {},
                                                                                 .writable = {},
                                                                                 .tied_to = {},
                                                                                 .overlaps = {}});
  begins_with<size_t, Box, vector<std::uint32_t>, Buffer, Buffer>(
      BlockPatch{.shard = {}, .box = {}, .positions = {}, .old_bits = {}, .new_bits = {}});
  begins_with<uint64_t, uint64_t>(ByteRange{.offset = {}, .length = {}});
  begins_with<string, uint64_t>(ObjectInfo{.key = {}, .bytes = {}});
  begins_with<optional<Seconds>, std::stop_token, std::function<void(double)>>(
      CallOptions{.timeout = {}, .stop = {}, .on_progress = {}});
  begins_with<int, CallOptions, shared_ptr<Group>, optional<DType>>(
      DigestOptions{.threads = {}, .call = {}, .group = {}, .dtype = {}});
  begins_with<Profile, int, CallOptions>(DiffOptions{.profile = {}, .threads = {}, .call = {}});
  begins_with<int, CallOptions>(ApplyOptions{.threads = {}, .call = {}});
  begins_with<optional<path>, bool, bool, optional<DType>, Profile, optional<uint64_t>, uint64_t,
              int, optional<path>, shared_ptr<Runtime>, shared_ptr<Group>, shared_ptr<Tracker>>(
      PublisherOptions{.base = {},
                       .upload_base = {},
                       .resume = {},
                       .dtype = {},
                       .profile = {},
                       .keep = {},
                       .bucket_bytes = {},
                       .threads = {},
                       .snapshot_dir = {},
                       .runtime = {},
                       .group = {},
                       .tracker = {}});
  begins_with<string, bool, optional<path>, CallOptions>(
      PublishOptions{.metadata = {}, .full = {}, .side_files = {}, .call = {}});
  begins_with<uint64_t, string, bool, uint64_t, uint64_t, uint64_t, uint64_t, uint64_t, double,
              double, string>(Report{.version = {},
                                     .digest = {},
                                     .full = {},
                                     .changed = {},
                                     .elements = {},
                                     .bytes = {},
                                     .dense_bytes = {},
                                     .anchor_bytes = {},
                                     .encode_seconds = {},
                                     .upload_seconds = {},
                                     .warning = {}});
  begins_with<optional<path>, optional<vector<string>>, optional<path>, optional<uint64_t>, int,
              shared_ptr<Runtime>, shared_ptr<Group>>(SubscriberOptions{.base = {},
                                                                        .only = {},
                                                                        .cache_dir = {},
                                                                        .patch_bytes = {},
                                                                        .threads = {},
                                                                        .runtime = {},
                                                                        .group = {}});
  begins_with<optional<uint64_t>, Seconds, CallOptions>(
      SyncOptions{.version = {}, .wait = Seconds(), .call = {}});
  begins_with<uint64_t, string, string, vector<string>, uint64_t, bool>(
      UpdateInfo{.version = {},
                 .digest = {},
                 .metadata = {},
                 .changed_tensors = {},
                 .bytes = {},
                 .undoable = {}});
  static_assert(std::equality_comparable<Box> && std::equality_comparable<ShardInfo>);
}

// Interfaces. Each "Least" overrides only what it had to, so no pure virtual can be added, and each
// "Whole" all the rest.

struct LeastRuntime : Runtime {
  Seconds now() override;
  void sleep(Seconds) override;
  uint64_t random() override;
};

struct LeastGroup : Group {
  int rank() const override;
  int size() const override;
  vector<Buffer> all_gather(Buffer, const Deadline&) override;
};

struct LeastStore : Store {
  string name() const override;
  optional<Buffer> get(const string&, ByteRange, const Deadline&) override;
};

struct WholeStore : LeastStore {
  void wait_for(const string&, Seconds, const Deadline&) override;
  int parallel_transfers() const override;
  void put(const string&, Bytes, const Deadline&) override;
  bool create(const string&, Bytes, const Deadline&) override;
  vector<ObjectInfo> list(const string&, const Deadline&) override;
  void remove(const string&, const Deadline&) override;
};

template <typename Base>
struct LeastSource : Base {
  const vector<ShardInfo>& shards() const override;
  Bytes read(size_t, const Box&, Buffer&) const override;
};

struct WholeSource : LeastSource<Source> {
  bool advance() override;
  bool is_one_pass() const override;
  void choose_names(const std::function<bool(string_view)>&) override;
};

struct LeastTarget : LeastSource<Target> {
  uint64_t write(std::span<const BlockPatch>, Direction) override;
};

struct WholeTarget : LeastTarget {
  void refresh() override;
  void note_no_update() override;
  void vet(string_view) override;
  void begin(bool) override;
  bool allows_concurrent_writes() const override;
  void finish() override;
  void abort() noexcept override;
};

struct LeastPendingPublish : PendingPublish {
  bool done() const override;
  Report result(const CallOptions&) override;
};

struct LeastUpdate : Update {
  const UpdateInfo& info() const override;
  void commit(const CallOptions&) override;
  void undo(const CallOptions&) override;
};

template <typename... Classes>
constexpr bool kAreComplete = ((std::default_initializable<Classes> &&
                                std::has_virtual_destructor_v<Classes>)&&...);

static_assert(kAreComplete<LeastRuntime, LeastGroup, LeastStore, LeastSource<Source>, LeastTarget,
                           LeastPendingPublish, LeastUpdate>);
static_assert(std::derived_from<Target, Source>);

// Calls, with all their arguments and with the fewest.

template <typename Wanted, typename... Results>
void give(const Results&... /*results*/) {
  static_assert((std::same_as<Wanted, Results> && ...));
}

void call_functions(Source& source, Target& target) {
  give<string_view>(dtype_name(DType::kF4));
  give<optional<DType>>(parse_dtype(string_view()));
  give<shared_ptr<Target>>(open_arrays(vector<Shard>()));
  give<shared_ptr<Source>>(open_checkpoint(path()));
  give<shared_ptr<Runtime>>(system_runtime());
  give<shared_ptr<Group>>(single_process());
  give<shared_ptr<Store>>(open_store(string()), open_store(string(), StoreOptions()));
  register_store(string(), StoreFactory());
  give<string>(digest(source), digest(source, DigestOptions()));
  give<Buffer>(diff(source, source), diff(source, source, DiffOptions()));
  sparsesync::apply(target, Bytes());
  sparsesync::apply(target, Bytes(), ApplyOptions());
}

void call_deadline(const Deadline& deadline) {
  give<Deadline>(Deadline(), Deadline(CallOptions()), Deadline(CallOptions(), system_runtime()));
  deadline.check(string_view());
  deadline.report(string_view(), 0.5);
  deadline.sleep(Seconds(), string_view());
  give<Deadline>(deadline.for_waiting(), deadline.afterwards(Seconds()),
                 deadline.stopped_by(std::stop_token()));
  give<Seconds>(deadline.remaining());
  give<std::stop_token>(deadline.stop_token());
  give<Runtime*>(&deadline.runtime());
  static_assert(std::copyable<Deadline>);
}

void call_publisher(const shared_ptr<Store>& store, Source& source) {
  Publisher publisher(store);
  give<Publisher>(Publisher(store, PublisherOptions()),
                  Publisher(store, PublisherOptions(), CallOptions()));
  give<Report>(publisher.publish(source), publisher.publish(source, PublishOptions()));
  const shared_ptr<PendingPublish> pending = publisher.publish_async(source);
  give<shared_ptr<PendingPublish>>(publisher.publish_async(source, PublishOptions()));
  give<bool>(pending->done());
  give<Report>(pending->result(), pending->result(CallOptions()));
  publisher.close();
  publisher.close(CallOptions());
}

void call_subscriber(const shared_ptr<Store>& store, const shared_ptr<Target>& target) {
  Subscriber subscriber(store, target);
  give<Subscriber>(Subscriber(store, target, SubscriberOptions()));
  const shared_ptr<Update> update = subscriber.prepare();
  give<shared_ptr<Update>>(subscriber.prepare(SyncOptions()), subscriber.sync(),
                           subscriber.sync(SyncOptions()));
  give<optional<uint64_t>>(std::as_const(subscriber).version());
  give<UpdateInfo>(update->info());
  update->commit();
  update->commit(CallOptions());
  update->undo();
  update->undo(CallOptions());
  static_assert(std::copyable<Subscriber>);
}

void call_tracker(Source& source, Target& target) {
  Tracker tracker;
  give<Tracker>(Tracker(2));
  tracker.begin_step(source);
  tracker.begin_step(source, CallOptions());
  tracker.end_step(source);
  tracker.end_step(source, CallOptions());
  tracker.cast(source, target);
  tracker.cast(source, target, CallOptions());
  give<uint64_t>(std::as_const(tracker).bytes());
  give<vector<string>>(std::as_const(tracker).missed());
}

}  // namespace released
