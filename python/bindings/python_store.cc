#include <nanobind/stl/pair.h>

#include <algorithm>

#include "base/fail.h"
#include "callback.h"
#include "format/keys.h"
#include "store/builtin.h"
#include "store/unfinished_downloads.h"

namespace sparsesync::python {
namespace {

constexpr int kParallelTransfers = 8;
constexpr int kParallelSmallReads = 32;
constexpr std::size_t kMostAbandoned = kParallelSmallReads + kParallelTransfers;
// Each look is a request that a cloud charges for.
constexpr Seconds kPollInterval{0.2};

// A store whose requests a Python object makes. _store.Backend describes that object.
class PythonStore final : public Store {
 public:
  explicit PythonStore(nb::object backend)
      : name_(nb::cast<std::string>(backend.attr("name"))),
        doing_("waiting for " + quote(name_)),
        can_wait_(nb::hasattr(backend, "wait_for")),
        backend_(hold(std::move(backend))) {}

  [[nodiscard]] std::string name() const override { return name_; }
  [[nodiscard]] int parallel_transfers() const override { return kParallelTransfers; }
  [[nodiscard]] int parallel_small_reads() const override { return kParallelSmallReads; }

  std::optional<Buffer> get(const std::string& key, ByteRange range,
                            const Deadline& deadline) override {
    require_valid_key(key);
    range = clip(range, INT64_MAX - 1);
    if (std::optional<Get> earlier = abandoned_.take(key, range.offset)) {
      try {
        std::optional<Buffer> bytes = finish(*earlier, deadline);
        if (bytes && (bytes->size() >= range.length || bytes->size() < earlier->range.length)) {
          bytes->resize(std::min<std::uint64_t>(bytes->size(), range.length));
          return bytes;
        }
      } catch (const StoreError&) {
        // That was the earlier call's failure.
      }
    }
    Get fresh{key, range, start_python([backend = backend_, key, range] {
                const nb::object found = backend->attr("get")(key, range.offset, range.length);
                return found.is_none() ? std::nullopt : std::optional(from_python(found));
              })};
    return finish(fresh, deadline);
  }

  void wait_for(const std::string& key, Seconds longest, const Deadline& deadline) override {
    if (!can_wait_) return poll_for(*this, key, longest, pace_, deadline);
    request(key, deadline, [longest](nb::handle backend, const std::string& name) {
      backend.attr("wait_for")(name, longest.count());
    });
  }

  void put(const std::string& key, Bytes content, const Deadline& deadline) override {
    request(key, deadline, [copy = copy_of(content)](nb::handle backend, const std::string& name) {
      backend.attr("put")(name, *copy);
    });
  }

  bool create(const std::string& key, Bytes content, const Deadline& deadline) override {
    return request(key, deadline,
                   [copy = copy_of(content)](nb::handle backend, const std::string& name) {
                     return nb::cast<bool>(backend.attr("create")(name, *copy));
                   });
  }

  std::vector<ObjectInfo> list(const std::string& folder, const Deadline& deadline) override {
    using Listing = std::vector<std::pair<std::string, std::uint64_t>>;
    Listing listing = request(folder, deadline, [](nb::handle backend, const std::string& name) {
      return nb::cast<Listing>(backend.attr("list")(name));
    });
    std::sort(listing.begin(), listing.end());
    std::vector<ObjectInfo> objects;
    for (auto& entry : listing) objects.push_back({std::move(entry.first), entry.second});
    return objects;
  }

  void remove(const std::string& key, const Deadline& deadline) override {
    request(key, deadline,
            [](nb::handle backend, const std::string& name) { backend.attr("remove")(name); });
  }

 private:
  struct Get {
    std::string key;
    ByteRange range;
    std::future<std::optional<Buffer>> result;
  };

  // A download that outlasts its call goes on, and the next call takes it over.
  std::optional<Buffer> finish(Get& get, const Deadline& deadline) {
    try {
      return await_python(get.result, deadline, doing_);
    } catch (...) {
      // A record may change, and a request that hangs must not hold up the next look at it.
      if (get.result.valid() && keys::attempt_of(get.key))
        abandoned_.keep(get.key, get.range.offset, {get.key, get.range, std::move(get.result)});
      throw;
    }
  }

  static Held copy_of(Bytes content) {
    return call_python([&] { return hold(to_python(content)); });
  }

  template <typename Call>
  std::invoke_result_t<Call, nb::handle, std::string> request(const std::string& key,
                                                              const Deadline& deadline, Call call) {
    require_valid_key(key);
    return call_python([backend = backend_, key, call] { return call(*backend, key); }, deadline,
                       doing_);
  }

  std::string name_;
  std::string doing_;
  bool can_wait_;
  PollPace pace_{kPollInterval};
  Held backend_;
  UnfinishedDownloads<Get> abandoned_{kMostAbandoned};
};

}  // namespace

void bind_python_stores(nb::module_& module) {
  module.def("register_store", [](const std::string& scheme, nb::object open) {
    register_store(scheme, [held = hold(std::move(open))](const std::string& url,
                                                          const StoreOptions& options) {
      if (!is_utf8(url)) fail<std::invalid_argument>("the store's URL is not UTF-8");
      return call_python([&] { return std::make_shared<PythonStore>((*held)(url, options)); });
    });
  });
}

}  // namespace sparsesync::python
