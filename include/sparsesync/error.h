#pragma once

#include <stdexcept>

namespace sparsesync {

// There is one kind for each thing a caller would do next. A message names the tensor, version or
// object, and the remedy. A misused argument throws std::invalid_argument instead.
class Error : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

// Stored bytes are damaged, or are not what their name claims. Fetch or write them again.
class CorruptError : public Error {
 public:
  using Error::Error;
};

// The weights have the wrong values, names, dtypes or shapes. Supply the right ones.
class MismatchError : public Error {
 public:
  using Error::Error;
};

// Another publisher or update got there first. For a Publisher this is final.
class ConflictError : public Error {
 public:
  using Error::Error;
};

// A file, stream, version or object does not exist.
class NotFoundError : public Error {
 public:
  using Error::Error;
};

// A store or the file system failed. Trying again may work.
class StoreError : public Error {
 public:
  using Error::Error;
};

// The call's timeout passed, or its stop token fired.
class TimeoutError : public Error {
 public:
  using Error::Error;
};

// The input is valid, but past a limit or of a kind that this release does not handle.
class UnsupportedError : public Error {
 public:
  using Error::Error;
};

}  // namespace sparsesync
