#include "base/host.hpp"

#include <sched.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cmath>
#include <cstdlib>
#include <limits>
#include <sstream>
#include <thread>

#include "base/cgroup.hpp"
#include "formats/text/units.hpp"
#include "fs/files.hpp"
#include "fs/kernel_files.hpp"

namespace ckpt::internal {
namespace {

Host find_host() {
  std::array<char, 256> name{};
  gethostname(name.data(), name.size() - 1);
  const std::string boot = read_kernel_file("/proc/sys/kernel/random/boot_id");
  // A random id matches no other process's, so without a boot id no lock is taken as proof.
  return {name.data(), boot.empty() ? random_hex() : std::string(trim(boot))};
}

// Returns the tightest limit on processor time among this process's cgroup and its ancestors, in cores.
double quota_in_cores(const Path& root) {
  const CgroupFolders found = find_cgroup("cpu", read_kernel_file(root / "proc/self/cgroup"),
                                          read_kernel_file(root / "proc/self/mountinfo"));
  double cores = std::numeric_limits<double>::infinity();
  for (const Path& folder : found.folders) {
    const auto text_of = [&](const char* name) {
      return read_kernel_file(root / folder.relative_path() / name);
    };
    std::istringstream numbers(
        found.is_v2 ? text_of("cpu.max") : text_of("cpu.cfs_quota_us") + " " + text_of("cpu.cfs_period_us"));
    double quota = 0, period = 0;
    if (numbers >> quota >> period && quota > 0 && period > 0) cores = std::min(cores, quota / period);
  }
  return cores;
}

}  // namespace

std::uint64_t local_world_size() {
  const char* text = std::getenv("LOCAL_WORLD_SIZE");
  return static_cast<std::uint64_t>(std::max(text ? std::strtoll(text, nullptr, 10) : 1, 1LL));
}

std::size_t allowed_cores() {
  cpu_set_t cores;
  return sched_getaffinity(0, sizeof cores, &cores) == 0 ? static_cast<std::size_t>(CPU_COUNT(&cores))
                                                         : std::max(std::thread::hardware_concurrency(), 1U);
}

std::size_t share_of_cores(std::size_t host_cores, const Path& root) {
  const double cores = std::min(static_cast<double>(host_cores), quota_in_cores(root));
  return static_cast<std::size_t>(std::ceil(cores / static_cast<double>(local_world_size())));
}

const Host& Host::current() {
  static const Host host = find_host();
  return host;
}

}  // namespace ckpt::internal
