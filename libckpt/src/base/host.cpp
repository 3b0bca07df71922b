#include "base/host.hpp"

#include <unistd.h>

#include <array>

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

}  // namespace

const Host& Host::current() {
  static const Host host = find_host();
  return host;
}

}  // namespace ckpt::internal
