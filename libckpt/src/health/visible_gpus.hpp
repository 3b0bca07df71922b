#pragma once

#include <optional>
#include <string>
#include <vector>

// Maps CUDA's device numbers to NVML's. NVML counts every GPU in the machine, while CUDA counts only the
// visible ones, and may order them differently.
namespace ckpt::internal {

using Uuids = std::vector<std::optional<std::string>>;

// Returns the NVML indices of the visible GPUs, in CUDA's order. `variable` is the value of
// CUDA_VISIBLE_DEVICES, or null if that is not set.
std::vector<int> visible_gpus(const char* variable, const Uuids& uuids);
std::vector<int> visible_gpus(const Uuids& uuids);

// Returns the NVML index of a CUDA device. If this process has loaded the CUDA driver, it is asked for the
// device's UUID, because only the driver knows its own order for certain.
std::optional<int> nvml_index_of(int cuda_index, const Uuids& uuids);

}  // namespace ckpt::internal
