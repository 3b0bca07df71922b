#include "health/visible_gpus.hpp"

#include <dlfcn.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <array>
#include <charconv>
#include <cstddef>
#include <cstdlib>
#include <numeric>
#include <string_view>

#include "formats/text/units.hpp"

namespace ckpt::internal {
namespace {

// Returns the NVML index for `name`, which is an index or a prefix of exactly one UUID.
std::optional<int> gpu_named(std::string_view name, const Uuids& uuids) {
  if (name.starts_with("MIG-GPU-")) name = name.substr(4, name.find('/') - 4);
  if (!name.starts_with("GPU-")) {
    int index = -1;
    std::from_chars(name.data(), name.data() + name.size(), index);
    return index >= 0 && index < std::ssize(uuids) ? std::optional(index) : std::nullopt;
  }
  const auto matches = [&](const std::optional<std::string>& uuid) {
    return uuid && lowercase(*uuid).starts_with(lowercase(name));
  };
  if (std::ranges::count_if(uuids, matches) != 1) return std::nullopt;
  return static_cast<int>(std::ranges::find_if(uuids, matches) - uuids.begin());
}

std::optional<std::string> uuid_from_driver(int cuda_index) {
  void* driver = dlopen("libcuda.so.1", RTLD_LAZY | RTLD_NOLOAD);
  if (!driver) return std::nullopt;
  auto* device_at = reinterpret_cast<int (*)(int*, int)>(dlsym(driver, "cuDeviceGet"));
  auto* uuid_of = reinterpret_cast<int (*)(void*, int)>(dlsym(driver, "cuDeviceGetUuid"));
  int device = 0;
  std::array<unsigned char, 16> bytes{};
  const bool known =
      device_at && uuid_of && device_at(&device, cuda_index) == 0 && uuid_of(bytes.data(), device) == 0;
  dlclose(driver);
  if (!known) return std::nullopt;
  std::string uuid = fmt::format("{:02x}", fmt::join(bytes, ""));
  for (const std::size_t dash : {20, 16, 12, 8}) uuid.insert(dash, 1, '-');
  return "GPU-" + uuid;
}

}  // namespace

std::vector<int> visible_gpus(const char* variable, const Uuids& uuids) {
  std::vector<int> indices;
  // A MIG instance's own UUID does not say which card it is on, so all cards count as visible.
  if (!variable || (std::string_view(variable).starts_with("MIG-") &&
                    !std::string_view(variable).starts_with("MIG-GPU-"))) {
    indices.resize(uuids.size());
    std::iota(indices.begin(), indices.end(), 0);
    return indices;
  }
  // As in CUDA, the list ends at its first bad entry.
  for (std::string_view rest = variable; !rest.empty();) {
    const std::size_t comma = std::min(rest.find(','), rest.size());
    const auto index = gpu_named(trim(rest.substr(0, comma)), uuids);
    if (!index || std::ranges::find(indices, *index) != indices.end()) break;
    indices.push_back(*index);
    rest.remove_prefix(std::min(comma + 1, rest.size()));
  }
  return indices;
}

std::vector<int> visible_gpus(const Uuids& uuids) {
  return visible_gpus(std::getenv("CUDA_VISIBLE_DEVICES"), uuids);
}

std::optional<int> nvml_index_of(int cuda_index, const Uuids& uuids) {
  if (const auto uuid = uuid_from_driver(cuda_index)) return gpu_named(*uuid, uuids);
  const std::vector<int> visible = visible_gpus(uuids);
  if (cuda_index < 0 || cuda_index >= std::ssize(visible)) return std::nullopt;
  return visible[static_cast<std::size_t>(cuda_index)];
}

}  // namespace ckpt::internal
