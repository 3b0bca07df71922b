#pragma once

#include <map>
#include <string>
#include <vector>

#include "ckpt/value.hpp"
#include "formats/foreign/byte_source.hpp"

namespace ckpt::internal {

// A tensor within another tool's file.
struct StoredTensor {
  Source storage;
  DType dtype = DType::uint8;
  Shape shape{};
  Shape strides{};          // in elements; empty means row-major
  std::int64_t offset = 0;  // in elements
  bool is_conjugated = false;
  bool is_negated = false;

  // A run of its bytes, counted in row-major order. Both ends lie between elements.
  void read(std::uint64_t first_byte, std::span<std::byte> packed) const;
};

// What has been parsed of such a file. No tensor has been read.
class ForeignFile {
 public:
  // Checks that the tensor lies within its storage. The same tensor again gets the same id.
  SavedTensor add(StoredTensor tensor);
  const StoredTensor& tensor(const SavedTensor& saved) const { return tensors_.at(saved.id); }

  // Takes over the tensors, warnings and checks of `other`, and returns its root with the new ids.
  Value absorb(const ForeignFile& other);

  std::string format;
  Value root;    // tensors are SavedTensor nodes, with no hash
  Value config;  // what the file says of itself, apart from the tree
  std::vector<std::string> warnings;

  // Each reads a part of the file, and throws ErrorCode::damaged if it is not as recorded.
  std::vector<std::function<void(const Tick&)>> checks;
  std::uint64_t checked_bytes = 0;

 private:
  std::vector<StoredTensor> tensors_;
  std::map<Shape, std::size_t> ids_;
};

// Chooses the parser by the content. Throws ErrorCode::damaged for a known format that is broken or cut
// short, and ErrorCode::unsupported, with what it seems to be, for anything else.
ForeignFile parse_foreign_file(const Source& source);

// For the writers: the same as StoredTensor::read, for a tensor from anywhere.
using ReadTensor = std::function<void(const SavedTensor&, std::uint64_t first_byte, std::span<std::byte>)>;

// Ranges that are read start at a multiple of this.
inline constexpr std::size_t stream_bytes = std::size_t{16} << 20;

// Hands `sink` the tensor's bytes, a buffer at a time.
void stream_tensor(const SavedTensor& tensor, const ReadTensor& read, Bytes& buffer, const Sink& sink);

}  // namespace ckpt::internal
