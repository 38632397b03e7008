#pragma once

#include <gtest/gtest.h>

#include <functional>
#include <string>
#include <string_view>

#include "sparsesync/error.h"

namespace sparsesync::test {

// Whether `call` throws a Kind whose message has these words.
template <typename Kind>
::testing::AssertionResult fails(std::string_view words, const std::function<void()>& call) {
  try {
    call();
  } catch (const Kind& error) {
    if (std::string_view(error.what()).find(words) != std::string_view::npos) {
      return ::testing::AssertionSuccess();
    }
    return ::testing::AssertionFailure()
           << "the message lacks \"" << words << "\": " << error.what();
  } catch (const std::exception& error) {
    return ::testing::AssertionFailure() << "another kind was thrown: " << error.what();
  }
  return ::testing::AssertionFailure() << "nothing was thrown";
}

}  // namespace sparsesync::test

#define EXPECT_FAILS(Kind, words, ...) \
  EXPECT_TRUE(::sparsesync::test::fails<Kind>(words, [&] { __VA_ARGS__; }))
