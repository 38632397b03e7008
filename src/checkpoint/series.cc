#include "checkpoint/series.h"

#include <algorithm>
#include <map>
#include <tuple>

#include "base/folder.h"
#include "base/number.h"
#include "checkpoint/listing.h"
#include "sparsesync/error.h"

namespace sparsesync {
namespace {

constexpr std::string_view kDigits = "0123456789";

// Where verl keeps the policy's weights in each step's folder.
constexpr const char* kVerlFolder = "/actor/huggingface";

// Trainers that rename a checkpoint when it is whole give it such a name until then.
bool is_temporary_name(std::string_view name) {
  return name.starts_with('.') || name.starts_with("tmp") || name.starts_with("_tmp") ||
         name.ends_with(".tmp") || name.ends_with("_tmp") || name.ends_with("-tmp") ||
         name.ends_with(".partial") || name.ends_with(".incomplete");
}

// Such as "latest" or "best", which would count a checkpoint twice, and out of its turn.
bool is_link_to_sibling(const fs::path& folder, const std::string& name) {
  std::error_code ignored;
  if (!fs::is_symlink(folder / name, ignored)) return false;
  const fs::path target = fs::canonical(folder / name, ignored);
  return fs::equivalent(target.parent_path(), folder, ignored) &&
         !is_temporary_name(target.filename().native());
}

bool is_part_of_folder(std::string_view name) {
  return name == kSingleFileName || name == kAdapterFileName || name.ends_with(".json") ||
         name.find("-of-") != std::string_view::npos;
}

// A name without its numbers, and the numbers in a form that sorts by value.
struct NameParts {
  std::string series;
  std::vector<std::pair<std::size_t, std::string_view>> numbers;
};

NameParts split_name(std::string_view name) {
  NameParts parts;
  while (!name.empty()) {
    std::string_view digits = name.substr(0, name.find_first_not_of(kDigits));
    parts.series += digits.empty() ? name[0] : '/';
    name.remove_prefix(std::max<std::size_t>(digits.size(), 1));
    if (digits.empty()) continue;
    digits.remove_prefix(std::min(digits.find_first_not_of('0'), digits.size()));
    parts.numbers.emplace_back(digits.size(), digits);
  }
  return parts;
}

}  // namespace

std::vector<std::string> list_saved_checkpoints(const fs::path& folder) {
  if (!holds_weights(folder)) refuse_pipeline(folder);
  std::vector<std::string> names;
  for (const std::string& name : list_folder(folder)) {
    if (is_temporary_name(name) || is_link_to_sibling(folder, name)) continue;
    if (!is_folder(folder / name)) {
      if (is_weights_name(name) && !is_part_of_folder(name)) names.push_back(name);
    } else if (holds_weights(folder / name)) {
      names.push_back(name);
    } else if (const std::string nested = name + kVerlFolder; holds_weights(folder / nested)) {
      names.push_back(nested);
    }
  }
  std::sort(names.begin(), names.end());
  if (names.empty() && holds_weights(folder)) names.emplace_back(kFolderItself);
  return names;
}

void sort_oldest_first(std::vector<std::string>& names,
                       const std::function<std::int64_t(const std::string&)>& written_ns) {
  std::map<std::string, std::int64_t> began_ns;
  for (const std::string& name : names) {
    std::int64_t& began = began_ns.try_emplace(split_name(name).series, INT64_MAX).first->second;
    began = std::min(began, written_ns(name));
  }
  const auto place = [&](const std::string& name) {
    const NameParts parts = split_name(name);
    return std::tuple(began_ns[parts.series], parts.series, parts.numbers);
  };
  std::stable_sort(names.begin(), names.end(),
                   [&](const std::string& a, const std::string& b) { return place(a) < place(b); });
}

std::string series_of(std::string_view name) {
  return split_name(name).series;
}

bool is_earlier_in_series(std::string_view a, std::string_view b) {
  const NameParts first = split_name(a);
  const NameParts second = split_name(b);
  return first.series == second.series && first.numbers < second.numbers;
}

std::optional<std::uint64_t> rise_in_series(std::string_view a, std::string_view b) {
  if (!is_earlier_in_series(a, b)) return std::nullopt;
  const NameParts first = split_name(a);
  const NameParts second = split_name(b);
  const auto [from, to] =
      std::mismatch(first.numbers.begin(), first.numbers.end(), second.numbers.begin());
  const std::optional<std::uint64_t> later = parse_number(to->second);
  // A zero has no digits left.
  return later ? std::optional(*later - parse_number(from->second).value_or(0)) : std::nullopt;
}

std::string name_of_checkpoint(const fs::path& path) {
  fs::path whole = fs::absolute(path).lexically_normal();
  if (!whole.has_filename()) whole = whole.parent_path();
  if (!whole.native().ends_with(kVerlFolder)) return whole.filename();
  return whole.parent_path().parent_path().filename().native() + kVerlFolder;
}

}  // namespace sparsesync
