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

  // Reads a range of the tensor's bytes, counted in row-major order. The range must consist of whole
  // elements.
  void read(std::uint64_t first_byte, std::span<std::byte> packed) const;
};

// The result of parsing another tool's file: its tree, and where each tensor lies. Tensor data is read only
// on demand.
class ForeignFile {
 public:
  // Adds a tensor, after checking that it lies within its storage. Adding the same tensor again returns the
  // same id, which preserves ties.
  SavedTensor add(StoredTensor tensor);
  const StoredTensor& tensor(const SavedTensor& saved) const { return tensors_.at(saved.id); }

  // Takes over the tensors, warnings and checks of `other`, and returns its root with the new ids.
  Value absorb(const ForeignFile& other);

  std::string format;
  Value root;    // tensors are SavedTensor nodes, with no hash
  Value config;  // the file's own metadata, apart from the tree
  std::vector<std::string> warnings;

  // Each check reads a part of the file, and throws ErrorCode::damaged if it does not match its checksum.
  std::vector<std::function<void(const Tick&)>> checks;
  std::uint64_t checked_bytes = 0;
  bool is_checked_by_reading = false;  // Some tensors have checksums that only a read of them checks.

 private:
  std::vector<StoredTensor> tensors_;
  std::map<Shape, std::size_t> ids_;
};

// Chooses a parser by the file's content. Throws ErrorCode::damaged if the format is known but the file is
// broken or truncated. For anything else it throws ErrorCode::unsupported, and says what the file seems to
// be.
ForeignFile parse_foreign_file(const Source& source);

// The writers get tensor data through this callback. It works like StoredTensor::read(), but the tensor may
// come from a checkpoint of any format.
using ReadTensor = std::function<void(const SavedTensor&, std::uint64_t first_byte, std::span<std::byte>)>;

// The buffer size of stream_tensor(). Every range that it reads starts at a multiple of this.
inline constexpr std::size_t stream_bytes = std::size_t{16} << 20;

// Passes the tensor's bytes to `sink`, one buffer at a time.
void stream_tensor(const SavedTensor& tensor, const ReadTensor& read, Bytes& buffer, const Sink& sink);

}  // namespace ckpt::internal
