#pragma once

#include <fcntl.h>
#include <unistd.h>

#include <algorithm>
#include <chrono>
#include <cstdio>
#include <filesystem>
#include <system_error>
#include <vector>

template <typename Action>
double seconds_for(Action action) {
  const auto start = std::chrono::steady_clock::now();
  action();
  return std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count();
}

// One measurement over all rounds.
class Series {
 public:
  void add(double seconds) { values_.insert(std::ranges::upper_bound(values_, seconds), seconds); }
  void clear() { values_.clear(); }
  double median() const { return (values_[values_.size() / 2] + values_[(values_.size() - 1) / 2]) / 2; }

  void print(const char* label) const {
    std::printf("  %-34s %7.3f s  (%.3f to %.3f)\n", label, median(), values_.front(), values_.back());
  }

 private:
  std::vector<double> values_;
};

inline void sync_path(const std::filesystem::path& path, bool evict = false) {
  const int file = open(path.c_str(), O_RDONLY);
  if (file < 0 || fsync(file) != 0) throw std::system_error(errno, std::generic_category(), path.string());
  if (evict) posix_fadvise(file, 0, 0, POSIX_FADV_DONTNEED);
  close(file);
}

inline void evict_from_cache(const std::filesystem::path& folder) {
  for (const auto& entry : std::filesystem::recursive_directory_iterator(folder))
    sync_path(entry.path(), true);
}

inline double bytes_under(const std::filesystem::path& folder) {
  std::uintmax_t bytes = 0;
  for (const auto& entry : std::filesystem::recursive_directory_iterator(folder)) {
    if (entry.is_regular_file()) bytes += entry.file_size();
  }
  return static_cast<double>(bytes);
}
