#pragma once

#include <cstdint>
#include <exception>
#include <optional>
#include <string>
#include <string_view>

// Lets an error keep its type where only numbers and text can go.
namespace sparsesync {

// The numbers are sent between ranks.
enum class ErrorKind : std::uint8_t {
  kStore,
  kTimeout,
  kCorrupt,
  kMismatch,
  kConflict,
  kNotFound,
  kUnsupported,
  kInvalidArgument,
  kLast = kInvalidArgument,
};

std::optional<ErrorKind> kind_of(const std::exception& error);
// By the name of its class in Python.
std::optional<ErrorKind> kind_named(std::string_view name);
std::string_view name_of(ErrorKind kind);
// Of a failure that is a std::exception.
std::string message_of(const std::exception_ptr& failure);
std::exception_ptr make_error(ErrorKind kind, const std::string& message);

}  // namespace sparsesync
