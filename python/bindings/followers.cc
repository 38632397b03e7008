#include <nanobind/stl/pair.h>

#include "callback.h"
#include "follow/rank.h"
#include "follow/servers.h"

namespace sparsesync::python {
namespace {

// The methods are those of EngineServer in adapters.py.
class PythonServer final : public EngineServer {
 public:
  PythonServer(std::string name, nb::object server)
      : name_(std::move(name)), server_(hold(std::move(server))) {}

  [[nodiscard]] std::string name() const override { return name_; }
  std::vector<std::string> ask_ranks(const std::string& request,
                                     const Deadline& deadline) override {
    return call<std::vector<std::string>>("ask_ranks", deadline, request);
  }
  bool is_paused(const Deadline& deadline) override { return call<bool>("is_paused", deadline); }
  void pause(const Deadline& deadline) override { call("pause", deadline); }
  void commit(const std::string& request, const Deadline& deadline) override {
    call("commit", deadline, request);
  }
  void clear_caches(const Deadline& deadline) override { call("clear_caches", deadline); }
  void label(const std::string& text, const Deadline& deadline) override {
    call("label", deadline, text);
  }
  void resume(const Deadline& deadline) override { call("resume", deadline); }

 private:
  template <typename Result = void, typename... Arguments>
  Result call(const char* method, const Deadline& deadline, const Arguments&... arguments) {
    const std::string doing = std::string("waiting for its ") + method;
    // A call that outlasted its deadline may still be under way.
    const auto run = [server = server_, method, arguments...,
                      turn = std::make_shared<Turn>(busy_, deadline)]() mutable {
      const std::shared_ptr<Turn> own = std::move(turn);
      const nb::object result = server->attr(method)(arguments...);
      if constexpr (!std::is_void_v<Result>) {
        Result value{};
        if (nb::try_cast(result, value)) return value;
        throw UnsupportedError(std::string("its ") + method + " returned the wrong type.");
      }
    };
    try {
      return call_python(std::move(run), deadline, doing);
    } catch (const std::invalid_argument& error) {
      throw StoreError(error.what());
    }
  }

  struct Turn {
    Turn(const std::shared_ptr<CallMutex>& shared, const Deadline& deadline)
        : mutex(shared), lock(*shared, deadline) {}

    std::shared_ptr<CallMutex> mutex;
    CallLock lock;
  };

  std::string name_;
  Held server_;
  std::shared_ptr<CallMutex> busy_ = std::make_shared<CallMutex>();
};

// As in _follower.py: `host` has only some of a PythonServer's methods.
class HostedServer final : public EngineServer {
 public:
  HostedServer(std::shared_ptr<EngineServer> server, nb::object host)
      : server_(std::move(server)), host_(server_->name(), std::move(host)) {}

  [[nodiscard]] std::string name() const override { return server_->name(); }
  std::vector<std::string> ask_ranks(const std::string& request,
                                     const Deadline& deadline) override {
    return server_->ask_ranks(request, deadline);
  }
  bool is_paused(const Deadline& deadline) override { return server_->is_paused(deadline); }
  void pause(const Deadline& deadline) override { host_.pause(deadline); }
  void commit(const std::string& request, const Deadline& deadline) override {
    server_->commit(request, deadline);
  }
  void clear_caches(const Deadline& deadline) override { server_->clear_caches(deadline); }
  void label(const std::string& text, const Deadline& deadline) override {
    server_->label(text, deadline);
    host_.label(text, deadline);
  }
  void resume(const Deadline& deadline) override { host_.resume(deadline); }

 private:
  std::shared_ptr<EngineServer> server_;
  PythonServer host_;
};

RankFailure describe_with(const Held& describe, const std::exception_ptr& failure) {
  try {
    std::rethrow_exception(failure);
  } catch (const nb::python_error& error) {
    return with_gil([&] {
      const nb::object parts = (*describe)(error.value());
      return RankFailure{kind_named(nb::cast<std::string>(parts[0])).value_or(ErrorKind::kStore),
                         nb::cast<std::string>(parts[1]), nb::cast<bool>(parts[2])};
    });
  } catch (const std::exception&) {
    return describe_failure(failure);
  }
}

RankHooks rank_hooks(const Held& subscribe, const Held& enter_thread, const Held& describe) {
  return {
      [subscribe] {
        return with_gil([&] {
          const Held subscriber = hold((*subscribe)());
          return std::shared_ptr<Subscriber>(subscriber,
                                             nb::cast<Subscriber*>(subscriber->attr("_core")));
        });
      },
      [enter_thread] { with_gil([&] { (*enter_thread)(); }); },
      [describe](const std::exception_ptr& failure) { return describe_with(describe, failure); }};
}

}  // namespace

void bind_followers(nb::module_& module) {
  nb::class_<Fleet>(module, "Follower")
      .def("__init__",
           [](Fleet* self, const std::shared_ptr<Store>& store,
              const std::vector<std::string>& urls, const nb::list& hosts, const nb::list& others,
              std::string engine, std::string in_flight, std::optional<fs::path> mirror,
              std::optional<fs::path> base, int threads, std::optional<int> max_paused) {
             FleetServers fleet = open_servers(store, urls,
                                               {std::move(engine),
                                                std::move(in_flight),
                                                std::move(mirror),
                                                {.base = std::move(base), .threads = threads}});
             for (std::size_t i = 0; i < urls.size(); ++i) {
               if (!hosts[i].is_none())
                 fleet.servers[i] = std::make_shared<HostedServer>(fleet.servers[i], hosts[i]);
             }
             for (const nb::handle server : others) {
               fleet.servers.push_back(std::make_shared<PythonServer>(
                   nb::cast<std::string>(server.attr("name")), nb::borrow(server)));
             }
             new (self) Fleet(store, std::move(fleet), {max_paused});
           })
      .def("sync",
           [](Fleet& self, std::optional<std::uint64_t> version, Timeout timeout, nb::handle warn,
              nb::handle note) {
             const Deadline deadline(interruptible(timeout));
             const FleetListener listener{
                 [&](std::string_view text) { with_gil([&] { warn(std::string(text)); }); },
                 [&](const std::string& server, const Switched& one) {
                   with_gil([&] {
                     note(hide_secrets(server), one.version->version, one.pause.count());
                   });
                 }};
             return without_gil([&] { return self.sync(version, deadline, listener); });
           })
      .def("is_ready", [](const Fleet& self) { return self.ready_version().has_value(); });

  nb::class_<Rank>(module, "Rank")
      .def("__init__",
           [](Rank* self, nb::object subscribe, nb::object enter_thread, nb::object describe) {
             new (self) Rank(rank_hooks(hold(std::move(subscribe)), hold(std::move(enter_thread)),
                                        hold(std::move(describe))));
           })
      .def("answer",
           [](Rank& self, const std::string& request) {
             return without_gil([&] { return self.answer(request); });
           })
      .def("set_memory",
           [](Rank& self, int memory) {
             without_gil([&] { self.set_memory(static_cast<EngineMemory>(memory)); });
           })
      .def("forget_weights", [](Rank& self) { without_gil([&] { self.forget_weights(); }); });
}

}  // namespace sparsesync::python
