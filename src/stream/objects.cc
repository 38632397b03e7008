#include "stream/objects.h"

#include "base/fail.h"

namespace sparsesync {

std::vector<std::uint64_t> list_numbers(Store& store, const char* folder,
                                        const Deadline& deadline) {
  std::vector<std::uint64_t> numbers;
  for (const ObjectInfo& object : store.list(folder, deadline.for_waiting())) {
    if (const auto number = keys::number_in(folder, object.key)) numbers.push_back(*number);
  }
  return numbers;
}

std::string describe_object(const Store& store, const std::string& key) {
  return fmt::format("{} in {}", key, quote(store.name()));
}

void require_valid_keep(std::uint64_t keep) {
  if (keep == 0) fail<std::invalid_argument>("keep must be 1 or more");
}

}  // namespace sparsesync
