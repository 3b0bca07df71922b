#pragma once

#include <fmt/format.h>

#include <utility>

#include "ckpt/error.hpp"

namespace ckpt::internal {

template <typename... Args>
[[noreturn]] void fail(ErrorCode code, fmt::format_string<Args...> format, Args&&... args) {
  throw Error(code, fmt::format(format, std::forward<Args>(args)...));
}

// Runs `action`, and puts `context` in front of the message of any Error from it.
template <typename Action>
auto with_context(std::string_view context, Action&& action) {
  try {
    return action();
  } catch (const Error& error) {
    fail(error.code(), "{}: {}", context, error.what());
  }
}

}  // namespace ckpt::internal
