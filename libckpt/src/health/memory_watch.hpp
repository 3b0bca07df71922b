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
#include "health/gpu_probe.hpp"
#include "health/host_probe.hpp"
#include "health/memory_rule.hpp"

namespace ckpt::internal {

struct MemoryAlarm {
  std::string reason;
  bool shrink = false;
};

// Reads each pool of memory, and feeds the reading to that pool's rules. Only the training thread may use it.
class MemoryWatch {
 public:
  MemoryWatch(const HealthOptions& options, Log log, Path system_root);

  // Starts to watch those of `devices` that are new. If there are any, returns the NVML indices of all
  // watched devices.
  std::optional<std::vector<int>> watch(const Devices& devices);
  const std::shared_ptr<const GpuProbe>& gpu_probe() const { return gpu_probe_; }

  std::optional<MemoryAlarm> check(const Moment& now, bool already_reduced);

  // Empties the allocators' caches and resets the high-water marks. It is called after an alarm's snapshot,
  // or after memory has run out.
  void relieve();

  // The tuner uses these two. step_pressure() returns the highest pressure since forget_peaks() among the
  // pools that hold a step's activations. forget_peaks() does what relieve() does, and also resets the
  // high-water mark that the kernel keeps for this process.
  double step_pressure();
  void forget_peaks();

  bool is_raised() const;
  bool is_host_raised() const { return ram_.rule.is_raised() || cgroup_.rule.is_raised(); }

  // Returns how much can be allocated on the host without coming near an alarm.
  std::uint64_t spare_host_bytes();

 private:
  struct Pool {
    std::string name;
    MemoryRule rule;
    std::optional<FragmentationRule> fragmentation{};
    ShrinkRule shrink{};
    std::shared_ptr<Device> device{};
    std::optional<int> nvml_index{};
    bool unknown = false;
  };

  std::optional<MemoryReading> read_device(const Pool& pool) const;
  std::pair<std::optional<MemoryReading>, std::optional<MemoryReading>> read_host();

  const HealthOptions& options_;
  Log log_;
  HostProbe host_probe_;
  std::shared_ptr<const GpuProbe> gpu_probe_;
  Pool ram_;
  Pool cgroup_;
  std::vector<Pool> devices_;
  std::optional<double> last_check_;
  double last_discovery_ = 0;

  // While the host is far from its limits, check() skips the full reading until this time has come or the
  // process has grown to this size.
  double next_host_read_seconds_ = 0;
  std::uint64_t next_host_read_size_ = 0;
};

}  // namespace ckpt::internal
