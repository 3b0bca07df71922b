#pragma once

#include <fmt/format.h>

#include <memory>
#include <mutex>
#include <string_view>
#include <utility>

#include "ckpt/error.hpp"

namespace ckpt::internal {

// Passes messages to the user's Logger, one at a time, and ignores any exception from it. Without a Logger,
// warnings and errors go to stderr.
class Log {
 public:
  explicit Log(Logger logger = {}) : logger_(std::move(logger)) {}

  static Log silent() {
    return Log([](LogLevel, std::string_view) {});
  }

  void write(LogLevel level, std::string_view message) const noexcept;

  template <typename... Args>
  void info(fmt::format_string<Args...> format, Args&&... args) const {
    write(LogLevel::info, fmt::format(format, std::forward<Args>(args)...));
  }

  template <typename... Args>
  void warn(fmt::format_string<Args...> format, Args&&... args) const {
    write(LogLevel::warning, fmt::format(format, std::forward<Args>(args)...));
  }

 private:
  Logger logger_;
  std::shared_ptr<std::mutex> mutex_ = std::make_shared<std::mutex>();
};

}  // namespace ckpt::internal
