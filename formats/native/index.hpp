#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "ckpt/value.hpp"
#include "formats/native/chunk_codec.hpp"

namespace ckpt::internal {

inline constexpr std::string_view data_magic = "CKPTDATA";

struct Chunk {
  std::uint64_t offset = 0;  // in the data file
  std::uint32_t size = 0;    // as stored
  Encoding encoding = Encoding::raw;
  std::uint64_t checksum = 0;  // of the stored bytes
};

// A rectangular part of a tensor. Its elements are stored in row-major order, in chunks of `chunk_bytes`.
struct Piece {
  Shape offset;
  Shape shape;
  std::size_t file = 0;
  Hash128 hash{};
  std::vector<Chunk> chunks{};
};

struct TensorRecord {
  DType dtype = DType::float32;
  Shape shape;
  std::vector<Piece> pieces;
};

// The name and the tag of the part of the state where ranks 1 and up store whatever differs from rank 0's
// state. That part maps each rank to a map from paths to values.
inline constexpr const char* ranks_name = "ranks";
inline constexpr const char* ranks_tag = "ckpt.ranks";

// Returns the map of ranks that `part` holds, or null if `part` does not have that tag.
const Map* ranks_in(const Value& part);

// The contents of an index file: the state tree, and where each tensor's bytes are stored.
struct Index {
  std::vector<std::string> files;
  std::vector<TensorRecord> tensors;
  Value state;  // a map
  Value config;

  SavedTensor saved_tensor(std::uint64_t id) const;
};

inline std::uint64_t chunk_count(std::uint64_t bytes) { return (bytes + chunk_bytes - 1) / chunk_bytes; }

// The state and the config are encoded in a separate step, so that a save can refuse a bad tree before it
// starts to write.
std::string encode_trees(const Value& state, const Value& config);

// `trees` is the result of encode_trees(). `unnamed` lists the tensors that a hard-linked data file holds but
// the state does not refer to.
std::string encode_index(const std::vector<std::string>& files, const std::vector<TensorRecord>& tensors,
                         std::string_view trees, const std::vector<TensorRecord>& unnamed = {});

// Says whether an index must hold every element of its tensors. A partial index, such as the one for a single
// rank's data file, may leave gaps.
enum class Coverage : std::uint8_t { whole, partial };

// Parses an index and checks everything that can be checked without the data files.
Index parse_index(std::string_view bytes, Coverage coverage = Coverage::whole);

}  // namespace ckpt::internal
