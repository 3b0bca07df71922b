// A libnvidia-ml.so.1 for tests. It is compiled against NVIDIA's header, and answers from the JSON file that
// STAND_IN_GPUS names: a list of GPUs. A field that is left out is "not supported".
#define NVML_NO_UNVERSIONED_FUNC_DEFS
#include <nvml.h>

#include <cstdio>
#include <cstdlib>
#include <fstream>
#include <nlohmann/json.hpp>

namespace {

nlohmann::json gpus() {
  const char* path = std::getenv("STAND_IN_GPUS");
  return nlohmann::json::parse(std::ifstream(path ? path : ""), nullptr, false);
}

template <typename Store>
nvmlReturn_t answer(nvmlDevice_t device, const char* field, Store store) {
  const nlohmann::json all = gpus();
  const std::size_t index = reinterpret_cast<std::size_t>(device) - 1;
  if (!all.is_array() || index >= all.size()) return NVML_ERROR_GPU_IS_LOST;
  if (!all[index].contains(field)) return NVML_ERROR_NOT_SUPPORTED;
  store(all[index][field]);
  return NVML_SUCCESS;
}

nvmlReturn_t answer_text(nvmlDevice_t device, const char* field, char* text, unsigned length) {
  return answer(device, field, [&](const std::string& it) { std::snprintf(text, length, "%s", it.c_str()); });
}

}  // namespace

nvmlReturn_t nvmlInit_v2() { return gpus().is_array() ? NVML_SUCCESS : NVML_ERROR_DRIVER_NOT_LOADED; }
nvmlReturn_t nvmlShutdown() { return NVML_SUCCESS; }
const char* nvmlErrorString(nvmlReturn_t result) {
  return result == NVML_ERROR_DRIVER_NOT_LOADED ? "Driver Not Loaded" : "Unknown Error";
}

nvmlReturn_t nvmlDeviceGetCount_v2(unsigned* count) {
  *count = static_cast<unsigned>(gpus().size());
  return NVML_SUCCESS;
}

nvmlReturn_t nvmlDeviceGetHandleByIndex_v2(unsigned index, nvmlDevice_t* device) {
  *device = reinterpret_cast<nvmlDevice_t>(std::size_t{index} + 1);
  return NVML_SUCCESS;
}

nvmlReturn_t nvmlDeviceGetName(nvmlDevice_t device, char* name, unsigned length) {
  return answer_text(device, "name", name, length);
}
nvmlReturn_t nvmlDeviceGetUUID(nvmlDevice_t device, char* uuid, unsigned length) {
  return answer_text(device, "uuid", uuid, length);
}

nvmlReturn_t nvmlDeviceGetMemoryInfo(nvmlDevice_t device, nvmlMemory_t* memory) {
  return answer(device, "memory", [&](const nlohmann::json& it) {
    memory->used = it[0];
    memory->total = it[1];
    memory->free = memory->total - memory->used;
  });
}

nvmlReturn_t nvmlDeviceGetUtilizationRates(nvmlDevice_t device, nvmlUtilization_t* utilization) {
  return answer(device, "load", [&](unsigned it) { *utilization = {it, 0}; });
}

nvmlReturn_t nvmlDeviceGetTemperature(nvmlDevice_t device, nvmlTemperatureSensors_t sensor, unsigned* temp) {
  if (sensor != NVML_TEMPERATURE_GPU) return NVML_ERROR_INVALID_ARGUMENT;
  return answer(device, "temperature", [&](unsigned it) { *temp = it; });
}

nvmlReturn_t nvmlDeviceGetCurrentClocksThrottleReasons(nvmlDevice_t device, unsigned long long* reasons) {
  return answer(device, "slowed", [&](bool it) {
    *reasons = it ? nvmlClocksThrottleReasonHwThermalSlowdown : nvmlClocksEventReasonGpuIdle;
  });
}

nvmlReturn_t nvmlDeviceGetTotalEccErrors(nvmlDevice_t device, nvmlMemoryErrorType_t type,
                                         nvmlEccCounterType_t counter, unsigned long long* count) {
  if (type != NVML_MEMORY_ERROR_TYPE_UNCORRECTED || counter != NVML_VOLATILE_ECC)
    return NVML_ERROR_INVALID_ARGUMENT;
  return answer(device, "ecc", [&](unsigned long long it) { *count = it; });
}

nvmlReturn_t nvmlDeviceGetComputeRunningProcesses_v3(nvmlDevice_t device, unsigned* count,
                                                     nvmlProcessInfo_t* infos) {
  const unsigned room = *count;
  const nvmlReturn_t result = answer(device, "processes", [&](const nlohmann::json& it) {
    *count = static_cast<unsigned>(it.size());
    for (unsigned i = 0; i < std::min(room, *count); ++i) infos[i] = {it[i][0], it[i][1], 0, 0};
  });
  return *count > room ? NVML_ERROR_INSUFFICIENT_SIZE : result;
}
