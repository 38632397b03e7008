#include "follow/fleet.h"

#include <algorithm>
#include <set>
#include <thread>

#include "base/fail.h"
#include "base/scope_exit.h"
#include "base/threads.h"
#include "checkpoint/side_files.h"
#include "stream/await.h"

namespace sparsesync {
namespace {

constexpr Seconds kCheckInterval{1};
// A sync waits for all its servers, so one that was silent before must not make every sync slow.
constexpr Seconds kTimeForSilentServer{2};

int places_for(const FollowerOptions& options, std::size_t servers) {
  const int places = options.max_paused.value_or(static_cast<int>(servers));
  if (servers == 0) fail<std::invalid_argument>("there are no servers");
  if (places < 1) fail<std::invalid_argument>("max_paused must be at least 1, not {}", places);
  return places;
}

// One message for all, and of a kind that ends a follower if trying again cannot help.
void throw_as_one(const std::vector<std::exception_ptr>& failures) {
  std::string message;
  std::set<std::optional<ErrorKind>> kinds;
  for (const std::exception_ptr& failure : failures) {
    try {
      if (failure) std::rethrow_exception(failure);
    } catch (const Error& error) {
      message += fmt::format("{}{}", message.empty() ? "" : " Also, ", error.what());
      kinds.insert(kind_of(error));
    }
  }
  for (const ErrorKind kind : {ErrorKind::kMismatch, ErrorKind::kUnsupported, ErrorKind::kConflict,
                               ErrorKind::kTimeout, ErrorKind::kCorrupt, ErrorKind::kNotFound}) {
    if (kinds.contains(kind)) std::rethrow_exception(make_error(kind, message));
  }
  if (!kinds.empty()) throw StoreError(message);
}

}  // namespace

Fleet::Fleet(std::shared_ptr<Store> store, FleetServers servers, const FollowerOptions& options)
    : reader_(std::move(store)),
      mirror_(std::move(servers.mirror)),
      takes_adapters_(servers.take_adapters),
      places_(places_for(options, servers.servers.size())) {
  std::set<std::string> seen;
  for (const std::shared_ptr<EngineServer>& server : servers.servers) {
    if (!server) fail<std::invalid_argument>("a server is null");
    const std::string name = server->name();
    if (!seen.insert(name).second) continue;
    drivers_.emplace_back(server, places_, [this, name](std::string_view text) {
      warn(fmt::format("server {}: {}", quote(name), text));
    });
  }
  served_.resize(drivers_.size());
}

std::uint64_t Fleet::sync(std::optional<std::uint64_t> version, const Deadline& deadline,
                          const FleetListener& listener) {
  const CallLock call(call_mutex_, deadline);
  target_.reset();
  ManifestPtr target;
  std::exception_ptr lack;
  std::vector<std::exception_ptr> failures(drivers_.size());
  std::vector<Lane> lanes = {[&](const Deadline& own) {
    const ScopeExit tells([&] { set_target(target); });
    try {
      target = find_target(version, own);
    } catch (const Error&) {
      lack = std::current_exception();
    }
  }};
  for (std::size_t server = 0; server < drivers_.size(); ++server) {
    lanes.emplace_back([&, server](const Deadline& own) {
      try {
        check(server, own);
        {
          std::unique_lock lock(mutex_);
          changed_.wait(lock, [&] { return target_.has_value(); });
        }
        update(server, target, own);
      } catch (const Error&) {
        failures[server] = std::current_exception();
      }
    });
  }
  run(lanes, deadline, listener);
  if (lack) std::rethrow_exception(lack);
  throw_as_one(failures);
  return target->version;
}

void Fleet::follow(const FollowOptions& options, const Deadline& deadline,
                   const FleetListener& listener) {
  const std::optional<std::uint64_t> version = options.version;
  const CallLock call(call_mutex_, deadline);
  target_.reset();
  for (Driver& driver : drivers_) driver.set_pinned(version.has_value());
  const auto repeating = [&](const Lane& step) -> Lane {
    return [this, step, step_timeout = options.step_timeout](const Deadline& own) {
      retry_forever(
          [&] {
            step(Deadline({step_timeout, own.stop_token()}));
          },
          [&](std::string_view message) { warn(std::string(message)); }, own);
    };
  };
  const auto untimed = [](const Deadline& own) { return Deadline({.stop = own.stop_token()}); };
  std::vector<Lane> lanes = {repeating([&](const Deadline& own) {
    const ManifestPtr target = find_target(version, own);
    set_target(target);
    if (version) return untimed(own).sleep(kCheckInterval, "following");
    await_newer(target, untimed(own));
  })};
  for (std::size_t server = 0; server < drivers_.size(); ++server) {
    lanes.push_back(repeating([&, server](const Deadline& own) {
      check(server, own);
      std::unique_lock lock(mutex_);
      const ManifestPtr target = target_.value_or(nullptr);
      lock.unlock();
      update(server, target, own);
      on_server(server, [&](Driver& driver) {
        driver.verify(options.verify_every, own.within(kTimeForShortCall));
      });
      lock.lock();
      const auto has_moved = [&] { return target_.value_or(nullptr) != target; };
      wait_at_most(kCheckInterval, changed_, lock, has_moved, untimed(own), "following");
    }));
  }
  run(lanes, deadline, listener);
}

std::optional<std::uint64_t> Fleet::ready_version() const {
  const std::lock_guard lock(mutex_);
  if (std::ranges::count(served_, nullptr) > 0) return std::nullopt;
  return std::ranges::min(served_, {}, &Manifest::version)->version;
}

std::vector<WorkerState> Fleet::workers() const {
  std::vector<WorkerState> states;
  std::ranges::transform(drivers_, std::back_inserter(states), &Driver::state);
  return states;
}

void Fleet::run(const std::vector<Lane>& lanes, const Deadline& deadline,
                const FleetListener& listener) {
  std::stop_source stop;
  const std::stop_callback passes_on(deadline.stop_token(), [&] { stop.request_stop(); });
  std::size_t running = lanes.size();
  std::exception_ptr failure;
  std::vector<std::jthread> threads;
  const ScopeExit stops([&] { stop.request_stop(); });
  threads.reserve(lanes.size());
  for (const Lane& lane : lanes) {
    threads.push_back(start_thread([&, own = deadline.stopped_by(stop.get_token())] {
      std::exception_ptr thrown;
      try {
        lane(own);
      } catch (const std::exception&) {
        thrown = std::current_exception();
      }
      const std::lock_guard lock(mutex_);
      if (thrown && stop.request_stop()) failure = thrown;
      --running;
      changed_.notify_all();
    }));
  }
  for (bool is_over = false; !is_over;) {
    std::unique_lock lock(mutex_);
    changed_.wait_for(lock, kDeadlineInterval, [&] { return running == 0 || !events_.empty(); });
    is_over = running == 0;
    const std::deque<Event> events = std::exchange(events_, {});
    lock.unlock();
    for (const Event& event : events) event(listener);
    try {
      if (!is_over) deadline.check("waiting for the servers");
    } catch (const TimeoutError&) {
      continue;  // Each lane has this timeout too, and can say what it was waiting for.
    }
  }
  if (failure) std::rethrow_exception(failure);
}

void Fleet::post(Event event) {
  const std::lock_guard lock(mutex_);
  events_.push_back(std::move(event));
  changed_.notify_all();
}

void Fleet::warn(std::string message) {
  post([message = std::move(message)](const FleetListener& listener) { listener.warn(message); });
}

ManifestPtr Fleet::find_target(std::optional<std::uint64_t> version, const Deadline& deadline) {
  ManifestPtr target = await_manifest(reader_, version, deadline);
  reader_.keep_only(target->version);
  const auto is_adapter_stream = [&](bool) {
    return is_adapter(reader_.file_list(*target, deadline));
  };
  if (!takes_adapters_ && with_retries(deadline, is_adapter_stream)) {
    fail<UnsupportedError>(
        "the stream holds an adapter, and the servers hold a whole model. Publish "
        "sparsesync.torch.merged(model) instead, or have 'sparsesync pull --follow --exec' give "
        "each version to the engine's own LoRA loading.");
  }
  return target;
}

void Fleet::set_target(ManifestPtr target) {
  const std::lock_guard lock(mutex_);
  const ManifestPtr last = target_.value_or(nullptr);
  if (!last || !target || last->checksum != target->checksum) target_ = std::move(target);
  changed_.notify_all();
}

void Fleet::await_newer(const ManifestPtr& target, const Deadline& deadline) {
  if (mirror_ && mirror_->is_in_use()) return mirror_->await_newer(target, deadline);
  await_version(reader_.store(), target->version + 1, kCheckInterval, deadline);
}

void Fleet::check(std::size_t server, const Deadline& deadline) {
  std::unique_lock lock(mutex_);
  const bool has_others = std::ranges::count(served_, nullptr) < std::ssize(served_);
  lock.unlock();
  on_server(server, [&](Driver& driver) {
    const Seconds longest =
        driver.is_silent() && has_others ? kTimeForSilentServer : kTimeForShortCall;
    driver.check(deadline.afterwards(std::min(deadline.remaining(), longest))
                     .stopped_by(deadline.stop_token()));
  });
}

void Fleet::update(std::size_t server, const ManifestPtr& target, const Deadline& deadline) {
  if (!target || drivers_[server].holds(*target)) return;
  Switched switched;
  on_server(server, [&](Driver& driver) { switched = driver.update(target, deadline); });
  post([name = drivers_[server].name(), switched](const FleetListener& listener) {
    listener.on_switch(name, switched);
  });
}

void Fleet::on_server(std::size_t server, const std::function<void(Driver&)>& step) {
  Driver& driver = drivers_[server];
  const ScopeExit notes([&] {
    {
      const std::lock_guard lock(mutex_);
      served_[server] = driver.serves();
    }
    post([this](const FleetListener& listener) { listener.on_ready_version(ready_version()); });
  });
  try {
    step(driver);
    driver.note_outcome("");
  } catch (const Error& error) {
    driver.note_outcome(error.what());
    const char* state = " It may hold a mix of versions, and stays paused until a sync succeeds.";
    std::rethrow_exception(
        make_error(kind_of(error).value_or(ErrorKind::kStore),
                   fmt::format("server {}: {}{}", quote(driver.name()), error.what(),
                               driver.is_kept_paused() ? state : "")));
  }
}

}  // namespace sparsesync
