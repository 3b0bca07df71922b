#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "base/log.hpp"
#include "ckpt/device.hpp"
#include "ckpt/health.hpp"
#include "health/allocator_probe.hpp"
#include "health/batch_rules.hpp"
#include "health/gpu_probe.hpp"
#include "health/host_probe.hpp"
#include "health/memory_rule.hpp"

namespace ckpt::internal {

enum class After : std::uint8_t { alarm, running_out };

struct MemoryAlarm {
  std::string reason;
  bool shrink = false;
};

// What the host's memory allows a save of this rank.
struct StagingRoom {
  std::uint64_t spare_bytes = 0;  // Staging may allocate this much more.
  bool is_low = true;             // The save should give back what it holds, and use as little as it can.
};

// Reads each pool of memory, and feeds the reading to that pool's rules. Only the training thread may use it.
class MemoryWatch {
 public:
  MemoryWatch(const HealthOptions& options, Log log, Path system_root);

  // The ranks on one host, this one included, share its memory.
  void set_ranks_on_host(std::uint64_t count) { ranks_on_host_ = count; }

  // Starts to watch those of `devices` that are new. If there are any, returns the NVML indices of all
  // watched devices.
  std::optional<std::vector<int>> watch(const Devices& devices);
  const std::shared_ptr<const GpuProbe>& gpu_probe() const { return gpu_probe_; }

  std::optional<MemoryAlarm> check(const Moment& now);
  GrowRule& growth() { return growth_; }
  void note_new_size(bool has_grown);

  // Empties the allocators' caches and resets the high-water marks. After a mere alarm, a cache is kept if
  // another process is taking the device's memory, because that one would take the cache too.
  void relieve(After after);

  // Resets the marks of the pools that hold a step's activations, and leaves the caches alone.
  void renew_marks();

  // The tuner uses these two. step_pressure() returns the highest pressure since forget_peaks() among the
  // pools that hold a step's activations. forget_peaks() does what relieve() does, and also resets the
  // high-water mark that the kernel keeps for this process.
  double step_pressure();
  void forget_peaks();

  bool is_raised() const;
  StagingRoom staging_room();

 private:
  struct Pool {
    std::string name;
    MemoryRule rule;
    ShrinkRule shrink;
    std::optional<FragmentationRule> fragmentation{};
    std::optional<AllocatorProbe> allocator{};  // Set for a device.
    std::optional<int> nvml_index{};
    std::uint64_t cache_in_ram = 0;  // The allocator's cache, if the device uses the host's memory.
    bool unknown = false;
  };

  bool is_host_raised() const { return ram_.rule.is_raised() || cgroup_.rule.is_raised(); }
  std::optional<MemoryReading> read_device(Pool& pool);
  std::pair<std::optional<MemoryReading>, std::optional<MemoryReading>> read_host();
  void judge(Pool& pool, const Moment& now, const std::optional<MemoryReading>& reading,
             std::optional<MemoryAlarm>& result);
  void check_host(const Moment& now, std::optional<MemoryAlarm>& result);

  const HealthOptions& options_;
  Log log_;
  HostProbe host_probe_;
  std::shared_ptr<const GpuProbe> gpu_probe_;
  std::uint64_t ranks_on_host_ = 1;
  Pool ram_;
  Pool cgroup_;
  std::vector<Pool> devices_;
  GrowRule growth_;
  std::optional<double> last_check_;
  double last_discovery_ = 0;

  // While the host is far from its limits, check() skips the full reading until this time has come or the
  // process has grown to this size.
  double next_host_read_seconds_ = 0;
  std::uint64_t next_host_read_size_ = 0;
};

}  // namespace ckpt::internal
