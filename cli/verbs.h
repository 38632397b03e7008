#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "base/file.h"
#include "command.h"
#include "console.h"
#include "sparsesync/delta.h"
#include "sparsesync/store.h"

namespace sparsesync::cli {

struct Arguments {
  std::string store;
  std::vector<std::string> store_options;
  std::string path;  // The one checkpoint, delta or folder that a verb names first.
  std::vector<std::string> paths;
  std::string output;
  std::optional<std::string> base;
  std::optional<std::string> cache_dir;
  std::optional<std::string> dtype;
  std::optional<std::string> exec;
  std::optional<std::string> html;
  std::optional<std::string> mirror;
  std::optional<std::string> ready_file;
  std::optional<std::string> listen;
  std::optional<std::string> upstream;
  std::optional<std::string> token_file;
  std::optional<std::uint64_t> max_connections;
  std::optional<std::uint64_t> version;
  std::optional<std::uint64_t> keep;
  std::optional<std::uint64_t> last;
  std::optional<std::uint64_t> bucket_bytes;
  std::optional<double> timeout;
  std::string profile_name = "smallest";
  std::string bandwidth = "1Gbit";
  std::string engine = "vllm";
  std::string in_flight = "keep";
  std::string metadata = "{}";
  double settle_seconds = 2;
  int threads = 1;
  bool json = false;
  bool full = false;
  bool skips_base_upload = false;
  bool watch = false;
  bool follow = false;
  LoadRenderer load_renderer;

  [[nodiscard]] Profile profile() const {
    return profile_name == "sliceable" ? Profile::kSliceable : Profile::kSmallest;
  }
  [[nodiscard]] std::optional<DType> cast_dtype() const {
    return dtype ? parse_dtype(*dtype) : std::nullopt;
  }
  [[nodiscard]] fs::path temporary_folder() const {
    return cache_dir.value_or(default_temporary_folder());
  }
};

// With the options of --store-option.
std::shared_ptr<Store> open_named_store(const std::string& url, const Arguments& arguments);
// A shell puts "step-10" before "step-9".
void warn_of_shell_order(const std::vector<std::string>& checkpoints, Console& console);

void run_analyze(const Arguments& arguments, Console& console);
void run_diff(const Arguments& arguments, Console& console);
void run_apply(const Arguments& arguments, Console& console);
void run_digest(const Arguments& arguments, Console& console);
void run_inspect(const Arguments& arguments, Console& console);
void run_publish(const Arguments& arguments, Console& console);
void run_pull(const Arguments& arguments, Console& console);
void run_follow(const Arguments& arguments, Console& console);
void run_log(const Arguments& arguments, Console& console);
void run_verify(const Arguments& arguments, Console& console);
void run_anchor(const Arguments& arguments, Console& console);
void run_gc(const Arguments& arguments, Console& console);
void run_serve(const Arguments& arguments, Console& console);

}  // namespace sparsesync::cli
