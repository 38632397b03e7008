#pragma once

#include <array>
#include <csignal>
#include <functional>
#include <optional>
#include <stdexcept>
#include <string>

#include "analyze/units.h"
#include "base/json.h"
#include "sparsesync/runtime.h"

namespace sparsesync::cli {

// Thrown from a call's progress callback once SIGINT or SIGTERM has come.
class Interrupted : public std::runtime_error {
 public:
  Interrupted() : std::runtime_error("interrupted") {}
};

// A verb's results, warnings and progress. It handles the two signals while it lives.
class Console {
 public:
  Console(bool prints_json, std::optional<double> timeout_seconds);
  ~Console();
  Console(const Console&) = delete;
  Console& operator=(const Console&) = delete;

  // For one step of the verb.
  CallOptions call();
  // For a wait between steps, which only a signal ends.
  Deadline untimed();
  // Repeats `step` through passing failures, until a signal comes.
  void follow(const std::function<void()>& step);
  // Runs `loop`, which must end by throwing what its deadline throws when a signal comes.
  static void until_interrupted(const std::function<void(const Deadline&)>& loop);
  // Takes the signals back from a library that took them.
  static void claim_signals();

  void print(const Json& result, const std::string& text);
  void warn(std::string_view message);
  void clear_progress();
  [[nodiscard]] bool prints_json() const { return prints_json_; }

 private:
  void show_progress(double share);

  bool prints_json_;
  std::optional<Seconds> timeout_;
  bool is_terminal_;
  bool shows_progress_ = false;
  double shown_share_ = 0;
  Seconds next_progress_;
  std::array<struct sigaction, 2> earlier_handlers_{};
};

void print_error(std::string_view message);
[[nodiscard]] bool was_interrupted();

// In ASCII, whatever bytes its strings hold.
std::string json_line(const Json& value);
// "1.02% changed, 61.3 kB, 212x smaller than dense"
std::string format_change(std::uint64_t changed, std::uint64_t elements, std::uint64_t bytes,
                          std::uint64_t dense_bytes);

}  // namespace sparsesync::cli
