#include "health/out_of_memory.hpp"

#include <algorithm>
#include <array>
#include <ranges>

namespace ckpt::internal {

// The bare phrase is left out, because TorchScript's errors quote the user's source code.
bool says_out_of_memory(std::string_view message) {
  static constexpr std::array signs{
      ": out of memory",     // the CUDA and HIP runtimes, the driver, Triton
      "'out of memory'",     // NCCL
      "CUDA out of memory",  // PyTorch's allocators, when another error repeats their words
      "HIP out of memory",
      "XPU out of memory",
      "backend out of memory",
      "would exceed allowed memory",  // cudaMallocAsync
      "DefaultCPUAllocator: ",
      "std::bad_alloc",
      "_ALLOC_FAILED",       // cuBLAS, cuFFT, hipBLAS, cuDNN 8
      "_ALLOCATION_FAILED",  // cuDNN 9
      "miopenStatusAllocFailed",
      "CUDA_ERROR_OUT_OF_MEMORY",
      "cudaErrorMemoryAllocation",
      "hipErrorOutOfMemory",
  };
  return std::ranges::any_of(signs,
                             [&](const char* sign) { return message.find(sign) != std::string_view::npos; });
}

std::string_view out_of_memory_line(std::string_view message) {
  for (const auto part : std::views::split(message, '\n')) {
    if (const std::string_view line(part.begin(), part.end()); says_out_of_memory(line)) return line;
  }
  return message.substr(0, message.find('\n'));
}

}  // namespace ckpt::internal
