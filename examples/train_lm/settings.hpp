#pragma once

#include <cstdint>
#include <string>

#include "ckpt/retention.hpp"

struct Settings {
  std::string directory;
  std::string mirror;
  std::string data = DEFAULT_DATA;
  std::string device = "cpu";
  std::int64_t steps = 200;
  std::int64_t every = 20;
  ckpt::Retention retention;
  std::int64_t batch_size = 16;
  std::int64_t micro_batch_size = 0;
  bool tune = false;
  bool overlap = false;
  bool rewind = false;
  bool in_order = false;
  std::int64_t diverge_at = 0;
  double leak_mib = 0;
};

// Parses the command line. It exits the program after --help or a bad flag.
Settings parse_settings(int argc, char** argv);
