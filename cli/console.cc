#include "console.h"

#include <unistd.h>

#include <atomic>
#include <cerrno>
#include <cstdio>
#include <system_error>

#include "base/fail.h"
#include "stream/retry.h"

namespace sparsesync::cli {
namespace {

constexpr std::array<int, 2> kSignals = {SIGINT, SIGTERM};
constexpr Seconds kProgressInterval{0.5};

std::atomic<bool> has_signal = false;

void note_signal(int /*signal*/) {
  has_signal = true;
}

void stop_if_interrupted(double /*share*/) {
  if (has_signal) throw Interrupted();
}

bool write_to(std::FILE* stream, const std::string& text) {
  return std::fwrite(text.data(), 1, text.size(), stream) == text.size() &&
         std::fflush(stream) == 0;
}

}  // namespace

Console::Console(bool prints_json, std::optional<double> timeout_seconds)
    : prints_json_(prints_json),
      timeout_(timeout_seconds),
      is_terminal_(::isatty(STDERR_FILENO) == 1),
      next_progress_(system_runtime()->now() + kProgressInterval) {
  has_signal = false;
  for (std::size_t i = 0; i < kSignals.size(); ++i) {
    ::sigaction(kSignals[i], nullptr, &earlier_handlers_[i]);
  }
  claim_signals();
}

void Console::claim_signals() {
  struct sigaction action {};
  action.sa_handler = note_signal;
  // A second signal ends the process at once, which every verb survives too.
  action.sa_flags = static_cast<int>(SA_RESETHAND | SA_RESTART);
  for (const int signal : kSignals) ::sigaction(signal, &action, nullptr);
}

Console::~Console() {
  clear_progress();
  for (std::size_t i = 0; i < kSignals.size(); ++i) {
    ::sigaction(kSignals[i], &earlier_handlers_[i], nullptr);
  }
}

CallOptions Console::call() {
  return {.timeout = timeout_, .on_progress = [this](double share) {
            stop_if_interrupted(share);
            if (is_terminal_) show_progress(share);
          }};
}

Deadline Console::untimed() {
  return Deadline({.on_progress = call().on_progress});
}

void Console::follow(const std::function<void()>& step) {
  until_interrupted([&](const Deadline& deadline) {
    retry_forever(
        step, [&](std::string_view message) { warn(message); }, deadline);
  });
}

void Console::until_interrupted(const std::function<void(const Deadline&)>& loop) {
  try {
    loop(Deadline({.on_progress = stop_if_interrupted}));
  } catch (const Interrupted&) {
    // That is how it ends.
  }
}

void Console::show_progress(double share) {
  const Seconds now = system_runtime()->now();
  if (now < next_progress_ || share == shown_share_) return;
  next_progress_ = now + kProgressInterval;
  shown_share_ = share;
  shows_progress_ = write_to(stderr, fmt::format("\r{:3.0f}%", 100 * share));
}

void Console::clear_progress() {
  if (shows_progress_) write_to(stderr, "\r    \r");
  shows_progress_ = false;
  shown_share_ = 0;
}

void Console::print(const Json& result, const std::string& text) {
  clear_progress();
  const std::string line = prints_json_ ? json_line(result) : text;
  // Not a StoreError, which a follower would answer by doing its step again.
  if (!write_to(stdout, line + "\n")) {
    throw std::system_error(errno, std::generic_category(), "cannot write to standard output");
  }
}

void Console::warn(std::string_view message) {
  clear_progress();
  write_to(stderr, fmt::format("sparsesync: warning: {}\n", message));
}

void print_error(std::string_view message) {
  write_to(stderr, fmt::format("sparsesync: {}\n", message));
}

bool was_interrupted() {
  return has_signal;
}

std::string json_line(const Json& value) {
  return value.dump(-1, ' ', true, Json::error_handler_t::replace);
}

std::string format_change(std::uint64_t changed, std::uint64_t elements, std::uint64_t bytes,
                          std::uint64_t dense_bytes) {
  const double ratio = fraction(dense_bytes, bytes);
  return fmt::format("{} changed, {}, {} smaller than dense",
                     format_share(fraction(changed, elements)), format_bytes(bytes),
                     ratio > 1 ? format_ratio(ratio) : "no");
}

}  // namespace sparsesync::cli
