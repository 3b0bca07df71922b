#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>

#include "store/catalog.hpp"
#include "store/contents.hpp"

namespace ckpt::internal {

// One of our own checkpoints, open for reading. It holds a shared lock on the manifest for as long as it
// lives, so that no pruner deletes the checkpoint.
class OpenCheckpoint final : public Contents {
 public:
  // Only the files decide whether the checkpoint opens, and recorded damage is ignored. Throws
  // ErrorCode::not_found if it has just been deleted.
  OpenCheckpoint(const Catalog& catalog, const Item& item, std::size_t workers);

  const Map& state() const override { return reader.index().state.as<Map>(); }
  const Value& config() const override { return reader.index().config; }
  void read_into(const TensorReads& reads) override { reader.read(reads); }
  void read(const SavedTensor& tensor, std::uint64_t first_byte, std::span<std::byte> packed) override {
    reader.read_range(tensor.id, first_byte, packed);
  }
  void expect(const std::vector<SavedTensor>& tensors) override;

  FileSystem& files;  // `info.path` is the folder in this.
  Manifest manifest;
  Lock lock;
  TensorReader reader;
};

}  // namespace ckpt::internal
