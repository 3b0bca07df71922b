#pragma once

#include <fmt/format.h>

#include <functional>
#include <memory>
#include <mutex>
#include <string>

#include "ckpt/metadata.hpp"
#include "fs/files.hpp"

namespace ckpt::internal {

// Passes messages to the user's Logger, one at a time. Never throws.
class Log {
 public:
  explicit Log(Logger logger = {}) : logger_(std::move(logger)) {}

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

// A lock proves something only to processes on the same running kernel.
struct Host {
  std::string name;
  std::string boot;

  static const Host& current();
  bool operator==(const Host&) const = default;
};

Timestamp system_time();

// A store's directory, and all that code on it takes from the world.
struct Context {
  Path directory;
  Log log{};
  FileSystem* fs = &real_file_system();
  std::function<Timestamp()> now = system_time;
  Host host = Host::current();
  std::string only{};  // the one checkpoint that the user's path named
};

// Absolute, so that a later chdir changes nothing, and without a trailing slash.
Path normalized(const Path& path);

// For a path that may also name a checkpoint's folder or a file in it. Throws ErrorCode::not_found.
Context locate(Context context);

// Appends to events.jsonl. A failure to do so blocks nothing.
void note_event(const Context& context, std::string_view event, std::string_view id,
                std::string_view detail) noexcept;

// Builds the public classes on a Context, which is how tests put in a file system or a clock.
struct Access {
  template <typename Public, typename... Args>
  static Public make(Args&&... args) {
    return Public(std::forward<Args>(args)...);
  }

  template <typename Public>
  static auto& run_of(const Public& manager) {
    return manager.run();
  }
};

}  // namespace ckpt::internal
