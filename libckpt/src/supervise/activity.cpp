#include "supervise/activity.hpp"

#include <algorithm>

namespace ckpt::internal {

Activity ActivityMeter::measure(const ProcessList& processes, double now) {
  const auto before = std::exchange(last_, {});
  const double since = std::exchange(last_seconds_, now);
  // A total falls when one of the threads ends.
  const auto rate = [&](auto first, auto second) {
    return std::max(static_cast<double>(second) - static_cast<double>(first), 0.0) /
           std::max(now - since, 0.01);
  };
  Activity activity;
  for (const ProcessInfo& info : processes) {
    const ProcessIo io = io_of(info.pid);
    last_[info.identity()] = {info, io};
    const auto found = before.find(info.identity());
    const Totals old = found == before.end() ? Totals{} : found->second;
    activity.cores += rate(old.info.cpu_seconds, info.cpu_seconds);
    activity.page_faults += rate(old.info.page_faults, info.page_faults);
    // A new process's I/O is not counted, because every program reads its libraries when it starts.
    if (found == before.end()) continue;
    activity.read_bytes += rate(old.io.read, io.read);
    activity.written_bytes += rate(old.io.written, io.written);
    activity.has_main_io |= io.by_main_thread > old.io.by_main_thread;
  }
  return since == 0 ? Activity{} : activity;
}

}  // namespace ckpt::internal
