#pragma once

#include <cstdint>
#include <map>
#include <utility>

#include "base/process_table.hpp"

namespace ckpt::internal {

// What some processes have done between two looks at them. The rates are per second.
struct Activity {
  double cores = 0;
  double page_faults = 0;
  double read_bytes = 0;
  double written_bytes = 0;
  bool has_main_io = false;  // A main thread has read or written something, if only a line of a log.

  // An idle process stays far below these rates, with its threads that poll and write a heartbeat.
  bool is_writing() const { return written_bytes >= 64e3; }
  bool is_moving_data() const { return read_bytes + written_bytes >= 64e3; }
  bool is_computing() const { return cores >= 0.05; }
};

// Measures the activity of a changing set of processes.
class ActivityMeter {
 public:
  // Returns the activity since the last call. The first call returns none.
  Activity measure(const ProcessList& processes, double now);

 private:
  struct Totals {
    ProcessInfo info;
    ProcessIo io;
  };

  std::map<std::pair<pid_t, std::uint64_t>, Totals> last_;
  double last_seconds_ = 0;
};

}  // namespace ckpt::internal
