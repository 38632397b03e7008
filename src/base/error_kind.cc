#include "base/error_kind.h"

#include <algorithm>
#include <array>

#include "sparsesync/error.h"

namespace sparsesync {
namespace {

struct KindTraits {
  std::string_view name;
  bool (*is_kind_of)(const std::exception&);
  std::exception_ptr (*make)(const std::string&);
};

template <typename Kind>
constexpr KindTraits traits(std::string_view name) {
  return {name,
          [](const std::exception& error) { return dynamic_cast<const Kind*>(&error) != nullptr; },
          [](const std::string& message) { return std::make_exception_ptr(Kind(message)); }};
}

constexpr std::array kKinds = {traits<StoreError>("StoreError"),
                               traits<TimeoutError>("TimeoutError"),
                               traits<CorruptError>("CorruptError"),
                               traits<MismatchError>("MismatchError"),
                               traits<ConflictError>("ConflictError"),
                               traits<NotFoundError>("NotFoundError"),
                               traits<UnsupportedError>("UnsupportedError"),
                               traits<std::invalid_argument>("ValueError")};

std::optional<ErrorKind> kind_at(const KindTraits* found) {
  if (found == kKinds.end()) return std::nullopt;
  return static_cast<ErrorKind>(found - kKinds.begin());
}

}  // namespace

std::optional<ErrorKind> kind_of(const std::exception& error) {
  return kind_at(
      std::ranges::find_if(kKinds, [&](const auto& one) { return one.is_kind_of(error); }));
}

std::optional<ErrorKind> kind_named(std::string_view name) {
  return kind_at(std::ranges::find(kKinds, name, &KindTraits::name));
}

std::string_view name_of(ErrorKind kind) {
  return kKinds.at(static_cast<std::size_t>(kind)).name;
}

std::exception_ptr make_error(ErrorKind kind, const std::string& message) {
  return kKinds.at(static_cast<std::size_t>(kind)).make(message);
}

std::string message_of(const std::exception_ptr& failure) {
  try {
    std::rethrow_exception(failure);
  } catch (const std::exception& error) {
    return error.what();
  }
}

}  // namespace sparsesync
