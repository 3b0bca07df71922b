#pragma once

#include <functional>
#include <span>
#include <vector>

#include "formats/tree/box.hpp"
#include "pipeline/checkpoint_files.hpp"
#include "pipeline/transfer.hpp"

namespace ckpt::internal {

using TensorReads = std::vector<std::pair<SavedTensor, TensorView>>;

// A copy of `saved` with its tensors in new host memory, which `read` fills. Tied tensors share theirs.
Value load_tensors(const Value& saved, const std::function<void(const TensorReads&)>& read);

// Reads and decodes tensors in parallel. A bad checksum throws ErrorCode::damaged and names the tensor.
class TensorReader {
 public:
  TensorReader(CheckpointFiles files, std::size_t workers) : files_(std::move(files)), workers_(workers) {}

  const Index& index() const { return files_.index; }

  // A target that is a shard gets its own box, however the tensor was cut when it was saved.
  void read(const TensorReads& reads);

  // Whole chunks of a tensor's bytes, in row-major order.
  void read_range(std::size_t id, std::uint64_t first_byte, std::span<std::byte> packed);

  void verify();

  // Only the stored bytes' checksums, which takes no decoding.
  void check_stored();

 private:
  struct Plan;
  struct Scratch {
    ChunkDecoder decoder;
    Bytes stored;
    Bytes raw;
  };

  void plan_all(Plan& plan);
  // A piece that is wanted only in part is read at once.
  void add_to_plan(Plan& plan, std::size_t id, const TensorView& target);
  void read_chunks(std::size_t id, const Piece& piece, std::uint64_t first_byte, std::span<std::byte> packed);
  void read_part(std::size_t id, const Piece& piece, const Box& wanted, const TensorView& target);
  // A chunk whose slice has no place is only checked.
  void decode(Plan& plan, std::size_t first, std::size_t count);
  void decode_job(Plan& plan, Job job, Scratch& scratch);
  void prefetch(Plan& plan, std::size_t chunk);
  void check_hashes(const Plan& plan) const;
  std::string path_of(std::size_t id) const;

  CheckpointFiles files_;
  std::size_t workers_;
  Transfer transfer_;
  std::vector<std::unique_ptr<Scratch>> scratch_;
};

}  // namespace ckpt::internal
