#pragma once

#include <algorithm>
#include <chrono>
#include <cstdlib>
#include <filesystem>
#include <stdexcept>
#include <vector>

template <typename Action>
double seconds_for(const Action& action) {
  const auto start = std::chrono::steady_clock::now();
  action();
  return std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count();
}

inline double median_of(std::vector<double> times) {
  std::ranges::sort(times);
  return times[times.size() / 2];
}

inline std::filesystem::path new_folder_in(const std::filesystem::path& parent) {
  std::string name = parent / "ckpt-bench-XXXXXX";
  if (!mkdtemp(name.data())) throw std::runtime_error("can't make " + name);
  return name;
}
