#include "health/gpu_probe.hpp"

#include <dlfcn.h>

#include <array>
#include <cstddef>

namespace ckpt::internal {
namespace {

template <typename Answer, typename Function, typename... Args>
std::optional<Answer> query(Function* function, nvml::Handle handle, Args... args) {
  Answer answer{};
  if (!function || !handle || function(handle, args..., &answer) != nvml::success) return std::nullopt;
  return answer;
}

std::optional<std::string> query_text(decltype(nvml::Functions::name) function, nvml::Handle handle) {
  std::array<char, nvml::text_size + 1> text{};
  if (!function || !handle || function(handle, text.data(), nvml::text_size) != nvml::success)
    return std::nullopt;
  return text.data();
}

std::optional<std::vector<GpuProcess>> query_processes(const nvml::Functions& api, nvml::Handle handle) {
  if (!api.processes || !handle) return std::nullopt;
  std::vector<nvml::Process> found(64);
  auto count = static_cast<unsigned>(found.size());
  nvml::Result result = api.processes(handle, &count, found.data());
  if (result == nvml::insufficient_size) {
    found.resize(count *= 2);  // More processes may start between the two calls.
    result = api.processes(handle, &count, found.data());
  }
  if (result != nvml::success) return std::nullopt;
  found.resize(count);
  std::vector<GpuProcess> processes;
  for (const nvml::Process& process : found) {
    processes.push_back({process.pid});
    if (process.used_memory != nvml::not_available) processes.back().memory_used = process.used_memory;
  }
  return processes;
}

}  // namespace

GpuProbe::GpuProbe() {
  // The library is never closed, because unloading it is not safe.
  void* library = dlopen("libnvidia-ml.so.1", RTLD_LAZY | RTLD_LOCAL);
  if (!library) {
    problem_ = "NVIDIA's driver library, libnvidia-ml.so.1, is not installed";
    return;
  }
#define CKPT_FIND(member, symbol, ...) \
  api_.member = reinterpret_cast<decltype(api_.member)>(dlsym(library, #symbol));
  CKPT_NVML_FUNCTIONS(CKPT_FIND)
#undef CKPT_FIND
  if (!api_.init || !api_.shutdown || !api_.count || !api_.handle || !api_.error_text) {
    problem_ = "NVIDIA's driver is too old";
    return;
  }
  nvml::Result result = api_.init();
  initialized_ = result == nvml::success;
  unsigned count = 0;
  if (initialized_) result = api_.count(&count);
  if (result != nvml::success) {
    problem_ = std::string("NVML says: ") + api_.error_text(result);
    return;
  }
  if (count == 0) problem_ = "NVML finds none";
  for (unsigned index = 0; index < count; ++index) {
    nvml::Handle handle = nullptr;
    handles_.push_back(api_.handle(index, &handle) == nvml::success ? handle : nullptr);
    uuids_.push_back(query_text(api_.uuid, handles_.back()));
  }
}

GpuProbe::~GpuProbe() {
  if (initialized_) api_.shutdown();
}

std::optional<nvml::Memory> GpuProbe::memory(int index) const {
  const auto memory = query<nvml::Memory>(api_.memory, handles_.at(static_cast<std::size_t>(index)));
  return memory && memory->total > 0 ? memory : std::nullopt;
}

GpuReading GpuProbe::read(int index) const {
  const nvml::Handle handle = handles_.at(static_cast<std::size_t>(index));
  GpuReading reading{.index = index,
                     .name = query_text(api_.name, handle),
                     .uuid = uuids_.at(static_cast<std::size_t>(index)),
                     .temperature = query<unsigned>(api_.temperature, handle, nvml::gpu_sensor),
                     .ecc_errors = query<unsigned long long>(api_.ecc_errors, handle, nvml::uncorrected,
                                                             nvml::since_driver_load),
                     .processes = query_processes(api_, handle)};
  if (const auto bytes = memory(index)) {
    reading.memory_total = bytes->total;
    reading.memory_used = bytes->used;
  }
  if (const auto load = query<nvml::Utilization>(api_.utilization, handle)) reading.load = load->gpu / 100.0;
  if (const auto reasons = query<unsigned long long>(api_.slowdown, handle)) {
    reading.thermal_slowdown = (*reasons & nvml::thermal_slowdown_bits) != 0;
  }
  return reading;
}

}  // namespace ckpt::internal
