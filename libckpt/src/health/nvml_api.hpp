#pragma once

#include <type_traits>

// The part of NVML's C interface that libckpt calls. It is declared here so that the build needs no CUDA. A
// test checks every line against NVIDIA's own header.
namespace ckpt::internal::nvml {

using Result = int;
using Handle = void*;

inline constexpr Result success = 0;
inline constexpr Result insufficient_size = 7;
inline constexpr int gpu_sensor = 0;
inline constexpr int uncorrected = 1;
inline constexpr int since_driver_load = 0;
// Slowed by software or by hardware.
inline constexpr unsigned long long thermal_slowdown_bits = 0x20 | 0x40;
inline constexpr unsigned long long not_available = ~0ULL;
inline constexpr unsigned text_size = 96;

struct Memory {
  unsigned long long total;
  unsigned long long free;
  unsigned long long used;
};

struct Utilization {
  unsigned gpu;
  unsigned memory;
};

struct Process {
  unsigned pid;
  unsigned long long used_memory;
  unsigned gpu_instance;
  unsigned compute_instance;
};

// X(member, symbol, type)
#define CKPT_NVML_FUNCTIONS(X)                                                                \
  X(init, nvmlInit_v2, Result())                                                              \
  X(shutdown, nvmlShutdown, Result())                                                         \
  X(error_text, nvmlErrorString, const char*(Result))                                         \
  X(count, nvmlDeviceGetCount_v2, Result(unsigned*))                                          \
  X(handle, nvmlDeviceGetHandleByIndex_v2, Result(unsigned, Handle*))                         \
  X(name, nvmlDeviceGetName, Result(Handle, char*, unsigned))                                 \
  X(uuid, nvmlDeviceGetUUID, Result(Handle, char*, unsigned))                                 \
  X(memory, nvmlDeviceGetMemoryInfo, Result(Handle, Memory*))                                 \
  X(utilization, nvmlDeviceGetUtilizationRates, Result(Handle, Utilization*))                 \
  X(temperature, nvmlDeviceGetTemperature, Result(Handle, int, unsigned*))                    \
  X(slowdown, nvmlDeviceGetCurrentClocksThrottleReasons, Result(Handle, unsigned long long*)) \
  X(ecc_errors, nvmlDeviceGetTotalEccErrors, Result(Handle, int, int, unsigned long long*))   \
  X(processes, nvmlDeviceGetComputeRunningProcesses_v3, Result(Handle, unsigned*, Process*))

// Pointers to NVML's functions. Any of them may be null, because an old driver may lack it.
struct Functions {
#define CKPT_DECLARE(member, symbol, ...) std::add_pointer_t<__VA_ARGS__> member = nullptr;
  CKPT_NVML_FUNCTIONS(CKPT_DECLARE)
#undef CKPT_DECLARE
};

}  // namespace ckpt::internal::nvml
