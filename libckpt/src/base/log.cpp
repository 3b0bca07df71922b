#include "base/log.hpp"

#include <cstdio>

#include "formats/text/escape.hpp"

namespace ckpt::internal {

void Log::write(LogLevel level, std::string_view message) const noexcept {
  try {
    const std::scoped_lock guard(*mutex_);
    if (logger_) {
      logger_(level, message);
    } else if (level != LogLevel::info) {
      fmt::print(stderr, "ckpt: {}: {}\n", level == LogLevel::error ? "error" : "warning",
                 escape_for_terminal(message));
    }
  } catch (...) {
    // Ignored: a broken logger must not break a save.
  }
}

}  // namespace ckpt::internal
