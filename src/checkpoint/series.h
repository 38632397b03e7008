#pragma once

#include <cstdint>
#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "base/file.h"

// The checkpoints that a trainer saves into one folder, and their order.
namespace sparsesync {

inline constexpr std::string_view kFolderItself = ".";

// Sorted by name. The folder itself counts only if it holds no others.
std::vector<std::string> list_saved_checkpoints(const fs::path& folder);

// Numbers order a series, and time orders one series against another: "initial", then "step-9" and
// "step-10", then "final".
void sort_oldest_first(std::vector<std::string>& names,
                       const std::function<std::int64_t(const std::string&)>& written_ns);

// The same for names that differ only in their numbers.
std::string series_of(std::string_view name);
// Whether two names differ only in their numbers, and `a` comes first.
[[nodiscard]] bool is_earlier_in_series(std::string_view a, std::string_view b);
// How far the first number that differs rises from `a` to `b`, if `a` is earlier in their series.
std::optional<std::uint64_t> rise_in_series(std::string_view a, std::string_view b);

// As list_saved_checkpoints has it, also for "." and with a closing slash.
std::string name_of_checkpoint(const fs::path& path);

}  // namespace sparsesync
