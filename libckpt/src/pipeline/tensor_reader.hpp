#pragma once

#include <functional>
#include <span>
#include <vector>

#include "pipeline/checkpoint_files.hpp"
#include "pipeline/transfer.hpp"

namespace ckpt::internal {

struct ReadRequest {
  std::size_t id;
  TensorView target;
};

// Reads and decodes tensors in parallel. A bad checksum throws ErrorCode::damaged and names the tensor.
class TensorReader {
 public:
  TensorReader(CheckpointFiles files, std::size_t workers) : files_(std::move(files)), workers_(workers) {}

  const Index& index() const { return files_.index; }

  void read(std::span<const ReadRequest> requests);

  // A copy of `saved` with its tensors in new host memory. Tied tensors share theirs.
  Value load(const Value& saved);

  // Shows `visit` each chunk of these tensors, from several threads at once, and keeps none.
  using Visitor = std::function<void(std::size_t chunk_number, ByteSpan bytes)>;
  void scan(std::span<const std::size_t> ids, const Visitor& visit);

  void verify();

 private:
  struct Plan;
  struct Scratch {
    ChunkDecoder decoder;
    Bytes stored;
    Bytes raw;
  };

  void add_to_plan(Plan& plan, std::size_t id, const TensorView& target) const;
  void decode(Plan& plan, std::size_t first, std::size_t count, const Visitor& visit);
  void decode_job(Plan& plan, Job job, Scratch& scratch, const Visitor& visit);
  void prefetch(Plan& plan, std::size_t chunk);
  void check_hashes(const Plan& plan) const;
  std::string path_of(std::size_t id) const;

  CheckpointFiles files_;
  std::size_t workers_;
  Transfer transfer_;
  std::vector<std::unique_ptr<Scratch>> scratch_;
};

}  // namespace ckpt::internal
