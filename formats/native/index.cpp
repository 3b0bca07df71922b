#include "formats/native/index.hpp"

#include <algorithm>

#include "formats/fail.hpp"
#include "formats/native/limits.hpp"
#include "formats/native/tree_codec.hpp"
#include "formats/tree/box.hpp"
#include "formats/tree/layout.hpp"

namespace ckpt::internal {
namespace {

constexpr std::string_view index_magic = "CKPTINDX";
constexpr std::size_t smallest_chunk_record = 11;
constexpr std::size_t smallest_piece_record = 17;

void write_lengths(WireWriter& wire, const Shape& lengths) {
  for (const std::int64_t length : lengths) wire.varint(static_cast<std::uint64_t>(length));
}

Shape read_lengths(WireReader& wire, std::size_t dimensions) {
  Shape lengths(dimensions);
  for (std::int64_t& length : lengths) length = static_cast<std::int64_t>(wire.varint());
  return lengths;
}

void write_piece(WireWriter& wire, const Piece& piece) {
  write_lengths(wire, piece.offset);
  write_lengths(wire, piece.shape);
  wire.varint(piece.file);
  wire.fixed64(piece.hash[0]);
  wire.fixed64(piece.hash[1]);
  for (const Chunk& chunk : piece.chunks) {
    wire.varint(static_cast<std::uint64_t>(chunk.encoding));
    wire.varint(chunk.offset);
    wire.varint(chunk.size);
    wire.fixed64(chunk.checksum);
  }
}

void write_tensor(WireWriter& wire, const TensorRecord& tensor) {
  wire.text(name_of(tensor.dtype));
  wire.varint(tensor.shape.size());
  write_lengths(wire, tensor.shape);
  wire.varint(tensor.pieces.size());
  for (const Piece& piece : tensor.pieces) write_piece(wire, piece);
}

Chunk read_chunk(WireReader& wire) {
  const std::uint64_t encoding = wire.varint();
  if (encoding > static_cast<std::uint64_t>(Encoding::planes)) {
    fail(ErrorCode::unsupported, "it uses chunk encoding {}; use a newer libckpt", encoding);
  }
  const std::uint64_t offset = wire.varint();
  const std::uint64_t size = wire.varint();
  if (size == 0 || size > chunk_bytes) fail(ErrorCode::damaged, "a chunk claims {} bytes", size);
  return {offset, static_cast<std::uint32_t>(size), static_cast<Encoding>(encoding), wire.fixed64()};
}

Piece read_piece(WireReader& wire, const TensorRecord& tensor, std::size_t file_count) {
  const std::size_t dimensions = tensor.shape.size();
  Piece piece{.offset = read_lengths(wire, dimensions), .shape = read_lengths(wire, dimensions)};
  for (std::size_t d = 0; d < dimensions; ++d) {
    if (piece.offset[d] < 0 || piece.shape[d] <= 0 || piece.shape[d] > tensor.shape[d] - piece.offset[d]) {
      fail(ErrorCode::damaged, "a piece is empty or lies outside its tensor");
    }
  }
  piece.file = wire.varint();
  if (piece.file >= file_count) fail(ErrorCode::damaged, "a piece is in a file that is not listed");
  piece.hash = {wire.fixed64(), wire.fixed64()};
  const std::uint64_t chunks = chunk_count(byte_size(tensor.dtype, piece.shape));
  if (chunks > wire.remaining() / smallest_chunk_record) {
    fail(ErrorCode::damaged, "a tensor claims {} bytes but the index is too short for that",
         byte_size(tensor.dtype, piece.shape));
  }
  piece.chunks.resize(chunks);
  for (Chunk& chunk : piece.chunks) chunk = read_chunk(wire);
  return piece;
}

TensorRecord read_tensor(WireReader& wire, std::size_t file_count) {
  const std::string_view name = wire.text();
  const std::optional<DType> dtype = dtype_named(name);
  if (!dtype) fail(ErrorCode::unsupported, "it uses the dtype '{}'; use a newer libckpt", name.substr(0, 64));
  TensorRecord tensor{*dtype, read_lengths(wire, wire.count("dimensions", max_dimensions)), {}};
  if (!checked_byte_size(tensor.dtype, tensor.shape))
    fail(ErrorCode::damaged, "a tensor has an impossible size");
  for (auto left = wire.count("pieces", limits::pieces_per_tensor, smallest_piece_record); left > 0; --left) {
    tensor.pieces.push_back(read_piece(wire, tensor, file_count));
  }
  return tensor;
}

}  // namespace

const Map* ranks_in(const Value& part) {
  const auto* tagged = part.get_if<Tagged>();
  return tagged && tagged->tag() == ranks_tag ? tagged->value().get_if<Map>() : nullptr;
}

SavedTensor Index::saved_tensor(std::uint64_t id) const {
  if (id >= tensors.size()) fail(ErrorCode::damaged, "the tree names tensor {}, which is not listed", id);
  const TensorRecord& tensor = tensors[id];
  std::vector<Hash128> hashes;
  hashes.reserve(tensor.pieces.size());
  for (const Piece& piece : tensor.pieces) hashes.push_back(piece.hash);
  return {id, tensor.dtype, tensor.shape, hashes.size() == 1 ? hashes.front() : combine(hashes)};
}

std::string encode_trees(const Value& state, const Value& config) {
  WireWriter wire;
  write_tree(wire, state);
  write_tree(wire, config);
  return std::move(wire.bytes);
}

std::string encode_index(const std::vector<std::string>& files, const std::vector<TensorRecord>& tensors,
                         std::string_view trees, const std::vector<TensorRecord>& unnamed) {
  WireWriter wire{.bytes = file_header(index_magic)};
  wire.varint(files.size());
  for (const std::string& file : files) wire.text(file);
  wire.varint(tensors.size() + unnamed.size());
  for (const TensorRecord& tensor : tensors) write_tensor(wire, tensor);
  for (const TensorRecord& tensor : unnamed) write_tensor(wire, tensor);
  wire.bytes.append(trees);
  if (wire.bytes.size() > limits::index_bytes) {
    fail(ErrorCode::invalid_argument,
         "the state holds more than {} bytes outside tensors; keep large data in tensors",
         limits::index_bytes);
  }
  return std::move(wire.bytes);
}

Index parse_index(std::string_view bytes, Coverage coverage) {
  check_file_header(bytes, index_magic);
  WireReader wire(bytes.substr(file_header_bytes));
  Index index;
  for (auto left = wire.count("files", limits::files); left > 0; --left) {
    if (!is_plain_name(index.files.emplace_back(wire.text()))) {
      fail(ErrorCode::damaged, "it names a file outside its folder");
    }
  }
  for (auto left = wire.count("tensors", limits::tensors); left > 0; --left) {
    index.tensors.push_back(read_tensor(wire, index.files.size()));
    if (coverage == Coverage::whole)
      check_pieces_fill(index.tensors.back().pieces, index.tensors.back().shape);
  }
  index.state = read_tree(wire, [&](std::uint64_t id) { return index.saved_tensor(id); });
  index.config = read_tree(
      wire, [](std::uint64_t) -> SavedTensor { fail(ErrorCode::damaged, "the config holds a tensor"); });
  if (!index.state.get_if<Map>()) fail(ErrorCode::damaged, "the state is not a map");
  if (wire.remaining() > 0) fail(ErrorCode::damaged, "it has {} bytes after its end", wire.remaining());
  return index;
}

}  // namespace ckpt::internal
