#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "ckpt/health.hpp"
#include "fs/file_system.hpp"

namespace ckpt::internal {

// Reads the host's memory use from files under /proc and /sys, which it keeps open. Only one thread may use
// it.
class HostProbe {
 public:
  // `root` is put in front of /proc and /sys.
  explicit HostProbe(Path root = "/");

  // Finds the cgroup and its limits again, because a process can be moved, and a limit set, at any time.
  void rediscover();

  // Fills in everything except the free disk space.
  HostReading read();

  // Returns this process's resident size. It costs about a tenth as much as read().
  std::optional<std::uint64_t> own_size();

  // Returns how far this process's peak size since the last reset_peak() lies above its present size.
  std::uint64_t peak_above_now();
  void reset_peak() { peak_at_reset_.reset(); }

  // Resets the kernel's high-water mark for this process. Without that, a peak that is lower than an earlier
  // one can't be seen. The reset also changes what getrusage reports.
  void reset_kernel_peak() const;

 private:
  struct LimitedCgroup {
    std::unique_ptr<ReadableFile> usage;
    std::unique_ptr<ReadableFile> stat;
    std::uint64_t limit = 0;
  };

  std::unique_ptr<ReadableFile> open(const Path& path) const;
  std::string_view text_of(const std::unique_ptr<ReadableFile>& file);

  Path root_;
  std::unique_ptr<ReadableFile> meminfo_;
  std::unique_ptr<ReadableFile> status_;
  std::unique_ptr<ReadableFile> statm_;
  std::vector<LimitedCgroup> cgroups_;
  bool is_v2_ = false;
  std::string buffer_ = std::string(8192, '\0');
  std::optional<std::uint64_t> peak_at_reset_;
  std::uint64_t max_file_pages_ = 0;
};

}  // namespace ckpt::internal
