#pragma once

#include <functional>
#include <stdexcept>
#include <string>
#include <string_view>

namespace ckpt {

enum class ErrorCode {
  invalid_argument,  // an option or a value that can't be used
  invalid_state,     // a call at the wrong time, such as a save before resume
  not_found,
  io,
  no_space,     // full disk or exceeded quota
  damaged,      // a bad checksum, or a short or missing file
  unsupported,  // a newer format, or a file system that can't hold a store
  mismatch,     // the checkpoint does not fit the tracked state
  busy,         // another process is writing to the store
  out_of_memory,
  rank_lost,  // another rank did not answer in time, or has gone
};

// The exception that the library throws. Its message names the path or the tensor, and the cause.
class Error : public std::runtime_error {
 public:
  Error(ErrorCode code, const std::string& message) : std::runtime_error(message), code_(code) {}
  ErrorCode code() const noexcept { return code_; }

 private:
  ErrorCode code_;
};

enum class LogLevel { info, warning, error };

// Receives the library's messages. It may be called from any thread, but never from two at once. If the
// Logger is empty, warnings and errors are printed to stderr.
using Logger = std::function<void(LogLevel, std::string_view message)>;

}  // namespace ckpt
