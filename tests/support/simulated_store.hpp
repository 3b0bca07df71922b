#pragma once

#include "support/simulated_file_system.hpp"
#include "support/toy_trainer.hpp"

inline Context context_on(SimulatedFileSystem& disk) {
  return {.directory = "/runs/gpt", .log = Log([](LogLevel, std::string_view) {}), .fs = &disk};
}

inline Store store_on(SimulatedFileSystem& disk) { return Access::make<Store>(context_on(disk)); }

// One thread and no probes, so that the operations come in one order.
inline Options orderly(Options options = {}) {
  options.health = {.enabled = false, .signals = {}};
  options.async = false;
  options.threads = 1;
  options.log_every = options.readings_every = 0;
  return options;
}

// What a finished recovery must not leave.
inline bool has_litter(SimulatedFileSystem& disk) {
  return std::ranges::any_of(store_on(disk).list(true),
                             [](const auto& it) { return it.status == Status::incomplete; }) ||
         std::ranges::any_of(disk.list("/runs/gpt"),
                             [](const std::string& name) { return name.ends_with(".tmp"); });
}
