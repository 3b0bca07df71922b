#pragma once

#include <exception>
#include <mutex>
#include <set>
#include <string>
#include <string_view>

#include "base/log.hpp"

namespace ckpt::internal {

// Runs the work that a checkpoint can do without, such as reading a metric or a probe, so that a fault in it
// never keeps the weights from the disk. Any thread may use it.
class SideFaults {
 public:
  explicit SideFaults(Log log) : log_(std::move(log)) {}

  // If `action` throws, this warns with `consequence` and the cause, once for each consequence.
  template <typename Action>
  void pass_over(std::string_view consequence, const Action& action) {
    try {
      action();
    } catch (const std::exception& error) {
      if (is_interrupt(error)) throw;
      warn_once(consequence, error.what());
    } catch (...) {
      warn_once(consequence, "an unknown exception");
    }
  }

  // Python raises Ctrl-C as an exception in whichever callback is running. That is no fault, so the extension
  // names such exceptions here, for the whole process, and they are thrown on.
  using IsInterrupt = bool (*)(const std::exception&);
  static void throw_interrupts(IsInterrupt test);
  static bool is_interrupt(const std::exception& error);

 private:
  void warn_once(std::string_view consequence, std::string_view cause);

  Log log_;
  std::mutex mutex_;
  std::set<std::string, std::less<>> warned_;
};

}  // namespace ckpt::internal
