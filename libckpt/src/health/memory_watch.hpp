#pragma once

#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "base/log.hpp"
#include "ckpt/device.hpp"
#include "health/gpu_probe.hpp"
#include "health/host_probe.hpp"
#include "health/memory_rule.hpp"

namespace ckpt::internal {

struct MemoryAlarm {
  std::string reason;
  bool shrink = false;
};

// Feeds the readings of each pool of memory to its rule. For the training thread.
class MemoryWatch {
 public:
  MemoryWatch(const HealthOptions& options, Log log, Path system_root);

  // Returns the NVML indices of the devices if there are new ones among them.
  std::optional<std::vector<int>> watch(const Devices& devices);
  const std::shared_ptr<const GpuProbe>& gpu_probe() const { return gpu_probe_; }

  std::optional<MemoryAlarm> check(const Moment& now, bool already_reduced);

  // After the snapshot: empties the allocators' caches, and starts the high-water marks afresh.
  void relieve();

  // For the tuner: the highest pressure where a step's activations are, since forget_peaks(). That is
  // relieve(), and also resets the high-water mark that the kernel keeps for this process.
  double step_pressure();
  void forget_peaks();

  bool is_raised() const;
  bool is_host_raised() const { return ram_.rule.is_raised() || cgroup_.rule.is_raised(); }

  // What can be allocated on the host without coming near an alarm.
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

  // While the host is far from its limits, its full reading can wait until one of these is passed.
  double next_host_read_seconds_ = 0;
  std::uint64_t next_host_read_size_ = 0;
};

}  // namespace ckpt::internal
