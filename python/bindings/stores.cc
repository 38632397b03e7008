#include <nanobind/stl/pair.h>

#include "base/file.h"
#include "base/secrets.h"
#include "callback.h"
#include "stream/broadcast.h"

namespace sparsesync::python {
namespace {

Bytes view_of(const nb::bytes& bytes) {
  return {static_cast<const std::uint8_t*>(bytes.data()), bytes.size()};
}

template <typename Call>
auto request(Timeout timeout, Call call) {
  return run_timed(timeout, [&](const CallOptions& options) { return call(Deadline(options)); });
}

// For the conformance suite and the benchmarks. They are no part of the interface.
void bind_requests(nb::class_<Store>& store) {
  using namespace nb::literals;
  store.def(
      "_get",
      [](Store& self, const std::string& key, std::uint64_t offset, std::uint64_t length,
         Timeout seconds) {
        const std::optional<Buffer> bytes = request(seconds, [&](const Deadline& deadline) {
          return self.get(key, {offset, length}, deadline);
        });
        return bytes ? std::optional(to_python(*bytes)) : std::nullopt;
      },
      "key"_a, "offset"_a = 0, "length"_a = UINT64_MAX, "timeout"_a = nb::none());
  store.def("_wait_for", [](Store& self, const std::string& key, double longest) {
    request({}, [&](const Deadline& deadline) { self.wait_for(key, Seconds(longest), deadline); });
  });
  store.def("_put", [](Store& self, const std::string& key, const nb::bytes& content) {
    const Bytes bytes = view_of(content);
    request({}, [&](const Deadline& deadline) { self.put(key, bytes, deadline); });
  });
  store.def("_create", [](Store& self, const std::string& key, const nb::bytes& content) {
    const Bytes bytes = view_of(content);
    return request({}, [&](const Deadline& deadline) { return self.create(key, bytes, deadline); });
  });
  store.def("_list", [](Store& self, const std::string& folder) {
    std::vector<std::pair<std::string, std::uint64_t>> listing;
    for (ObjectInfo& object :
         request({}, [&](const Deadline& deadline) { return self.list(folder, deadline); })) {
      listing.emplace_back(std::move(object.key), object.bytes);
    }
    return listing;
  });
  store.def("_remove", [](Store& self, const std::string& key) {
    request({}, [&](const Deadline& deadline) { self.remove(key, deadline); });
  });
}

// Apart from the store, so that the thread which fills it does not keep the store alive.
struct ReceiverHandle {
  std::shared_ptr<BroadcastReceiver> receiver;
};

void bind_broadcast(nb::module_& module) {
  using Fallback = std::optional<std::shared_ptr<Store>>;
  module.def("make_broadcaster", [](nb::object send, std::string name, std::uint64_t keep,
                                    const Fallback& fallback) {
    const auto broadcast = [held = hold(std::move(send))](Buffer message,
                                                          const Deadline& deadline) {
      call_python(
          [held, shared = to_shared(std::move(message))] {
            (*held)(nb::bytearray(shared.bytes.data(), shared.bytes.size()));
          },
          deadline, "broadcasting");
    };
    return make_broadcaster(broadcast, {std::move(name), keep, fallback.value_or(nullptr)});
  });
  nb::class_<ReceiverHandle>(module, "BroadcastReceiver")
      .def(
          "__init__",
          [](ReceiverHandle* self, std::string name, std::uint64_t keep, const Fallback& fallback) {
            new (self) ReceiverHandle{std::make_shared<BroadcastReceiver>(
                BroadcastOptions{std::move(name), keep, fallback.value_or(nullptr)})};
          })
      .def("store",
           [](const ReceiverHandle& self) -> std::shared_ptr<Store> { return self.receiver; })
      .def("deliver",
           [](const ReceiverHandle& self, const nb::bytearray& message) {
             const Bytes bytes(static_cast<const std::uint8_t*>(message.data()), message.size());
             without_gil([&] { self.receiver->deliver(bytes); });
           })
      .def("close", [](const ReceiverHandle& self, std::string why) {
        self.receiver->close(std::move(why));
      });
}

}  // namespace

void bind_stores(nb::module_& module) {
  nb::class_<Store> store(module, "Store", nb::is_weak_referenceable(),
                          "Where a stream lies. open_store makes one.");
  store.def_prop_ro("name", &Store::name);
  bind_requests(store);
  module.def("open_store", [](const nb::bytes& url, const StoreOptions& options) {
    return open_store({url.c_str(), url.size()}, options);
  });
  module.def("hide_secrets", [](const std::string& text) { return hide_secrets(text); });
  bind_broadcast(module);
}

}  // namespace sparsesync::python
