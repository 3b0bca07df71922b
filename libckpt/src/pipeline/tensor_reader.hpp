#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <optional>
#include <span>
#include <string>
#include <utility>
#include <vector>

#include "formats/native/chunk_codec.hpp"
#include "formats/tree/box.hpp"
#include "pipeline/checkpoint_files.hpp"
#include "pipeline/chunk_fetcher.hpp"
#include "pipeline/slice_stream.hpp"
#include "pipeline/transfer.hpp"

namespace ckpt::internal {

using TensorReads = std::vector<std::pair<SavedTensor, TensorView>>;

// Returns a copy of `saved` whose tensors are in new host memory, which `read` fills. Tied tensors share
// their memory.
Value load_tensors(const Value& saved, const std::function<void(const TensorReads&)>& read);

// Reads and decodes tensors in parallel. A bad checksum throws ErrorCode::damaged and names the tensor.
class TensorReader {
 public:
  TensorReader(CheckpointFiles files, std::size_t workers);

  const Index& index() const { return files_.index; }

  // Says that other processes on this host are reading the same checkpoint. That is also assumed if the
  // launcher has started several.
  void expect_other_readers() { has_other_readers_ = true; }

  // Fills each target from its saved tensor. A target that is a shard gets its own region, however the tensor
  // was sharded when it was saved.
  void read(const TensorReads& reads);

  // Says what will be read next, so that files in a mirror are downloaded in few large ranges. The targets
  // need no memory.
  void expect(const TensorReads& reads);

  // Reads a range of a tensor's bytes, in row-major order. The range must consist of whole chunks.
  void read_range(std::size_t id, std::uint64_t first_byte, std::span<std::byte> packed);

  // Decodes every tensor, and checks the chunks' checksums and the content hashes.
  void verify();

  // Checks only the checksums of the stored bytes, which needs no decoding.
  void check_stored();

 private:
  struct Plan;

  void expect(const Plan& plan);
  void plan_all(Plan& plan);
  // Adds the pieces that `target` needs in full to the plan. A piece that it needs only in part is read at
  // once. The plan refers to `target`.
  void add_to_plan(Plan& plan, std::size_t id, const TensorView& target);
  void read_chunks(std::size_t id, const Piece& piece, std::uint64_t first_byte, std::span<std::byte> packed);
  void read_part(std::size_t id, const Piece& piece, const Box& wanted, const TensorView& target);
  void read_by_way_of_host(std::size_t id, const TensorView& target);
  // A chunk whose slice has no memory is only checked.
  void decode(Plan& plan);
  void decode_job(Plan& plan, ChunkFetcher& fetcher, Job job, std::byte* memory, ChunkDecoder& decoder);
  void check_hashes(const Plan& plan) const;
  std::string path_of(std::size_t id) const;

  CheckpointFiles files_;
  std::size_t workers_;
  bool has_other_readers_;
  SliceStream stream_;
  Transfer transfer_;
  std::vector<std::optional<ChunkDecoder>> decoders_;  // One for each thread.
  // Every thread's stored bytes. Together they fill huge pages, into which a disk reads much faster.
  HostBuffer stored_;
};

}  // namespace ckpt::internal
