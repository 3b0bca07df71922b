#pragma once

#include <functional>
#include <string>

#include "formats/foreign/foreign_file.hpp"

// Reads the folders of PyTorch's Distributed Checkpoint.
namespace ckpt::internal {

inline constexpr const char* dcp_format = "Distributed Checkpoint";
inline constexpr const char* dcp_metadata_name = ".metadata";

// Returns a file of the checkpoint's folder.
using OpenNamed = std::function<Source(const std::string& name)>;

// The root is the nested state dict. A tensor's shards are joined as it is read, and each shard's CRC is
// checked before its first use. Errors name the file.
ForeignFile parse_dcp(const OpenNamed& open);

}  // namespace ckpt::internal
