#include "health/host_probe.hpp"

#include <unistd.h>

#include <algorithm>
#include <charconv>
#include <cstddef>
#include <cstdint>
#include <span>
#include <string>
#include <string_view>
#include <utility>

#include "base/cgroup.hpp"
#include "ckpt/error.hpp"
#include "formats/text/units.hpp"
#include "fs/files.hpp"
#include "fs/kernel_files.hpp"

namespace ckpt::internal {
namespace {

// Version 1 of cgroups reports the absence of a limit as a huge number.
constexpr std::uint64_t no_limit = std::uint64_t{1} << 60;
constexpr std::uint64_t kibibyte = 1024;

std::optional<std::uint64_t> first_number(std::string_view text) {
  text = trim(text.substr(0, text.find('\n')));
  std::uint64_t number = 0;
  if (std::from_chars(text.data(), text.data() + text.size(), number).ec != std::errc()) return std::nullopt;
  return number;
}

// Returns a value from lines of the form "name value", multiplied by `unit`. `name` includes its separator.
std::optional<std::uint64_t> field(std::string_view text, std::string_view name, std::uint64_t unit = 1) {
  for (std::size_t at = text.find(name); at != std::string_view::npos; at = text.find(name, at + 1)) {
    if (at > 0 && text[at - 1] != '\n') continue;
    const auto number = first_number(text.substr(at + name.size()));
    return number ? std::optional(*number * unit) : std::nullopt;
  }
  return std::nullopt;
}

}  // namespace

HostProbe::HostProbe(Path root)
    : root_(std::move(root)),
      meminfo_(open("/proc/meminfo")),
      status_(open("/proc/self/status")),
      statm_(open("/proc/self/statm")),
      arcstats_(open("/proc/spl/kstat/zfs/arcstats")) {
  rediscover();
}

std::unique_ptr<ReadableFile> HostProbe::open(const Path& path) const {
  try {
    return real_file_system().open(root_ / path.relative_path());
  } catch (const Error&) {
    return nullptr;
  }
}

// Returns the file's text, which is valid until the next call. It is empty if the file can't be read.
std::string_view HostProbe::text_of(const std::unique_ptr<ReadableFile>& file) {
  try {
    while (file) {
      const std::size_t size = read_all(*file, 0, std::as_writable_bytes(std::span(buffer_)));
      if (size < buffer_.size()) return std::string_view(buffer_).substr(0, size);
      buffer_.resize(2 * size);
    }
  } catch (const Error&) {
    // Ignored: the reading is unknown.
  }
  return {};
}

void HostProbe::rediscover() {
  const std::string own(text_of(open("/proc/self/cgroup")));
  const CgroupFolders found = find_cgroup("memory", own, text_of(open("/proc/self/mountinfo")));
  is_v2_ = found.is_v2;
  cgroups_.clear();
  for (const Path& folder : found.folders) {
    auto limit = first_number(text_of(open(folder / (is_v2_ ? "memory.max" : "memory.limit_in_bytes"))));
    // Version 1 also reports the limits of cgroups above the mount point, whose folders a container can't
    // see.
    if (!is_v2_ && folder == found.folders.back()) {
      limit = field(text_of(open(folder / "memory.stat")), "hierarchical_memory_limit ")
                  .value_or(limit.value_or(no_limit));
    }
    // Above memory.high the kernel slows a process down until it has all but stopped.
    if (const auto high = is_v2_ ? first_number(text_of(open(folder / "memory.high"))) : std::nullopt)
      limit = std::min(*high, limit.value_or(no_limit));
    if (!limit || *limit >= no_limit) continue;
    cgroups_.push_back({open(folder / (is_v2_ ? "memory.current" : "memory.usage_in_bytes")),
                        open(folder / "memory.stat"),
                        open(folder / (is_v2_ ? "memory.peak" : "memory.max_usage_in_bytes")), *limit});
  }
}

// ZFS keeps a cache of its own, which the kernel counts as used. It shrinks to `c_min` under pressure.
std::uint64_t HostProbe::reclaimable_zfs_cache() {
  const std::string_view stats = text_of(arcstats_);
  // Each line has a name, the number of a type, and the value.
  const auto value = [&](std::string_view name) -> std::uint64_t {
    const std::size_t start = stats.find(name);
    if (start == std::string_view::npos) return 0;
    const std::string_view line = stats.substr(start, stats.find('\n', start + 1) - start);
    return first_number(line.substr(line.rfind(' '))).value_or(0);
  };
  return minus(value("\nsize "), value("\nc_min "));
}

HostReading HostProbe::read() {
  const std::string_view meminfo = text_of(meminfo_);
  HostReading reading{.memory_total = field(meminfo, "MemTotal:", kibibyte),
                      .memory_available = field(meminfo, "MemAvailable:", kibibyte)};
  freed_ = {.in_ram = field(meminfo, "MemFree:", kibibyte).value_or(UINT64_MAX)};
  if (reading.memory_total && reading.memory_available) {
    reading.memory_available =
        std::min(*reading.memory_available + reclaimable_zfs_cache(), *reading.memory_total);
    reading.memory_used = minus(*reading.memory_total, *reading.memory_available);
  }
  std::uint64_t least_room = no_limit;
  for (const LimitedCgroup& cgroup : cgroups_) {
    const auto usage = first_number(text_of(cgroup.usage));
    const std::string_view stat = text_of(cgroup.stat);
    const auto active = field(stat, is_v2_ ? "active_file " : "total_active_file ");
    const auto inactive = field(stat, is_v2_ ? "inactive_file " : "total_inactive_file ");
    if (!reading.cgroup_limit) reading.cgroup_limit = cgroup.limit;
    if (!usage || !active || !inactive) continue;
    const std::uint64_t used =
        minus(*usage, *active + *inactive + field(stat, "slab_reclaimable ").value_or(0));
    if (minus(cgroup.limit, used) >= least_room) continue;
    least_room = minus(cgroup.limit, used);
    reading.cgroup_limit = cgroup.limit;
    reading.cgroup_used = used;
    const std::uint64_t peak = first_number(text_of(cgroup.peak)).value_or(cgroup.limit);
    freed_.in_cgroup = minus(std::min(peak, cgroup.limit), *usage);
  }
  return reading;
}

std::optional<std::uint64_t> HostProbe::own_size() {
  static const auto page_bytes = static_cast<std::uint64_t>(sysconf(_SC_PAGESIZE));
  const std::string_view sizes = text_of(statm_);
  const auto pages = first_number(sizes.substr(std::min(sizes.find(' '), sizes.size())));
  return pages ? std::optional(*pages * page_bytes) : std::nullopt;
}

void HostProbe::reset_kernel_peak() const { write_kernel_file(root_ / "proc/self/clear_refs", "5"); }

void HostProbe::reset_peak() {
  peak_at_reset_.reset();
  working_ = {};
}

// The user's code may read the kernel's high-water mark too, so this does not reset it. Instead, the mark is
// ignored until it rises above its first reading after reset_peak().
std::uint64_t HostProbe::working_memory() {
  const std::string_view status = text_of(status_);
  const auto peak = field(status, "VmHWM:", kibibyte);
  const auto resident = field(status, "VmRSS:", kibibyte);
  const auto file_pages = field(status, "RssFile:", kibibyte);
  if (!peak || !resident || !file_pages) return 0;
  // Code pages that were evicted since the peak are no part of a step's working memory.
  max_file_pages_ = std::max(max_file_pages_, *file_pages);
  if (!peak_at_reset_) peak_at_reset_ = peak;
  if (*peak <= *peak_at_reset_) return 0;
  return working_.observe(minus(*resident, *file_pages), minus(*peak, max_file_pages_));
}

}  // namespace ckpt::internal
