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

// A box within a tensor. Its elements are stored in row-major order, cut every `chunk_bytes`.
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

// The part of the state in which ranks 1 and up have what differs from rank 0's: a map from the rank to a
// map from paths to values.
inline constexpr const char* ranks_name = "ranks";
inline constexpr const char* ranks_tag = "ckpt.ranks";

// Null if `part` is something else.
const Map* ranks_in(const Value& part);

// The state tree, and where each tensor's bytes are.
struct Index {
  std::vector<std::string> files;
  std::vector<TensorRecord> tensors;
  Value state;  // a map
  Value config;

  SavedTensor saved_tensor(std::uint64_t id) const;
};

inline std::uint64_t chunk_count(std::uint64_t bytes) { return (bytes + chunk_bytes - 1) / chunk_bytes; }

// The trees come encoded (see encode_trees), so that a save can refuse them before it starts to write.
std::string encode_trees(const Value& state, const Value& config);
std::string encode_index(const std::vector<std::string>& files, const std::vector<TensorRecord>& tensors,
                         std::string_view trees, const std::vector<TensorRecord>& unnamed = {});

// Checks everything that can be checked without the data files. One rank's share has gaps.
enum class Coverage : std::uint8_t { whole, partial };
Index parse_index(std::string_view bytes, Coverage coverage = Coverage::whole);

// Throws ErrorCode::damaged for an overlap or a gap.
void check_pieces_fill(const TensorRecord& tensor);

}  // namespace ckpt::internal
