#pragma once

#include <cstdint>

// What a test can do to the simulated accelerator that it can't do to a real one.
struct Simulation {
  std::int64_t others_bytes = 0;
  bool retries = false;
  bool memory_info_fails = false;
  int pinned_requests = 0;
};

inline Simulation simulation;
