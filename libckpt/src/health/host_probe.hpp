#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "ckpt/health.hpp"
#include "fs/file_system.hpp"
#include "health/memory_reading.hpp"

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

  // Returns how far this process's size rises within a step, by its peaks since the last reset_peak().
  std::uint64_t working_memory();
  void reset_peak();

  // The most memory that a step can have used and freed, as of the last read(). The kernel's mark also counts
  // the pages of a file that was mapped for a while, but those are still in the page cache, and not free.
  struct Freed {
    std::uint64_t in_ram = UINT64_MAX;
    std::uint64_t in_cgroup = UINT64_MAX;
  };
  const Freed& freed() const { return freed_; }

  // Resets the kernel's high-water mark for this process. Without that, a peak that is lower than an earlier
  // one can't be seen. The reset also changes what getrusage reports.
  void reset_kernel_peak() const;

 private:
  struct LimitedCgroup {
    std::unique_ptr<ReadableFile> usage;
    std::unique_ptr<ReadableFile> stat;
    std::unique_ptr<ReadableFile> peak;
    std::uint64_t limit = 0;
  };

  std::unique_ptr<ReadableFile> open(const Path& path) const;
  std::string_view text_of(const std::unique_ptr<ReadableFile>& file);
  std::uint64_t reclaimable_zfs_cache();

  Path root_;
  std::unique_ptr<ReadableFile> meminfo_;
  std::unique_ptr<ReadableFile> status_;
  std::unique_ptr<ReadableFile> statm_;
  std::unique_ptr<ReadableFile> arcstats_;
  std::vector<LimitedCgroup> cgroups_;
  bool is_v2_ = false;
  std::string buffer_ = std::string(8192, '\0');
  std::optional<std::uint64_t> peak_at_reset_;
  std::uint64_t max_file_pages_ = 0;
  WorkingMemory working_;
  Freed freed_;
};

}  // namespace ckpt::internal
