#pragma once

#include <optional>
#include <string>
#include <vector>

// NVML counts every GPU in the machine. CUDA counts only the visible ones, and in another order.
namespace ckpt::internal {

using Uuids = std::vector<std::optional<std::string>>;

// NVML's indices in CUDA's order. `variable` is CUDA_VISIBLE_DEVICES, or null if that is not set.
std::vector<int> visible_gpus(const char* variable, const Uuids& uuids);
std::vector<int> visible_gpus(const Uuids& uuids);

// Asks the CUDA driver for the UUID if this process has it loaded, since only it knows its own order.
std::optional<int> nvml_index_of(int cuda_index, const Uuids& uuids);

}  // namespace ckpt::internal
