#pragma once

#include <cstdint>

// These limits bound the memory and time that a file can cost a reader. A writer refuses to exceed them.
namespace ckpt::internal::limits {

inline constexpr std::uint64_t json_bytes = std::uint64_t{8} << 20;
inline constexpr int json_depth = 16;
inline constexpr std::uint64_t index_bytes = std::uint64_t{1} << 30;
inline constexpr int tree_depth = 100;
inline constexpr std::uint64_t tree_nodes = 8'000'000;
inline constexpr std::uint64_t tensors = 2'000'000;
inline constexpr std::uint64_t pieces_per_tensor = 16'384;
inline constexpr std::uint64_t files = 65'536;

// The remaining limits apply to other tools' files.
inline constexpr std::uint64_t pickle_objects = 16'000'000;
inline constexpr int pickle_depth = 250;
inline constexpr std::uint64_t expanded_bytes = std::uint64_t{4} << 30;  // of a tensor with a stride of 0

}  // namespace ckpt::internal::limits
