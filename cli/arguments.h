#pragma once

#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "command.h"
#include "console.h"
#include "maintain/stream_admin.h"

namespace sparsesync::cli {

// What every verb takes.
struct CommonArguments {
  bool json = false;
  std::optional<double> timeout;
  int threads = default_threads();
  FindOnHub find_on_hub;

  // Where the checkpoint is that an argument names.
  [[nodiscard]] std::string locate(const std::string& checkpoint) const;
};

// What the verbs take that read a stream.
struct StoreArguments : CommonArguments {
  std::string store;
  std::vector<std::string> store_options;
  std::optional<std::string> base;
  std::optional<std::string> cache_dir;

  [[nodiscard]] fs::path temporary_folder() const {
    return cache_dir.value_or(default_temporary_folder());
  }
};

// With the options of --store-option.
std::shared_ptr<Store> open_named_store(const std::string& url, const StoreArguments& arguments);
StreamAdmin open_stream(const StoreArguments& arguments);
// A shell puts "step-10" before "step-9".
void warn_of_shell_order(const std::vector<std::string>& checkpoints, Console& console);

}  // namespace sparsesync::cli
