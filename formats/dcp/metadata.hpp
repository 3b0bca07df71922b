#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "formats/foreign/byte_source.hpp"
#include "formats/tree/box.hpp"

// Parses the .metadata file of PyTorch's Distributed Checkpoint, which says where each value and shard lies.
namespace ckpt::internal {

// A range of a data file. It holds what torch.save writes for one value or one shard.
struct DcpExtent {
  std::size_t file = 0;  // a position in DcpMetadata::files
  std::uint64_t offset = 0;
  std::uint64_t size = 0;
};

struct DcpShard : Box {
  DcpExtent extent{};
};

// Invariant: the shards are not empty, and fill the shape without overlap.
struct DcpTensor {
  DType dtype = DType::float32;
  Shape shape{};
  std::vector<DcpShard> shards{};
};

// One leaf of the state dict.
struct DcpItem {
  std::string name{};
  std::vector<Key> path{};  // An integer is a position in a list.
  std::optional<DcpTensor> tensor{};
  DcpExtent extent{};  // This is for a value that is not a tensor.
};

struct DcpMetadata {
  std::vector<std::string> files{};
  std::vector<DcpItem> items{};  // in the order of the state dict
};

DcpMetadata parse_dcp_metadata(const Source& source);

}  // namespace ckpt::internal
