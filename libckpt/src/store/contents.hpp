#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>
#include <utility>
#include <vector>

#include "ckpt/store.hpp"
#include "formats/foreign/byte_source.hpp"
#include "pipeline/tensor_reader.hpp"

namespace ckpt::internal {

// The open files behind a Checkpoint, in any format. Only one thread may use them at a time.
class Contents {
 public:
  explicit Contents(CheckpointInfo checkpoint) : info(std::move(checkpoint)) {}
  virtual ~Contents() = default;

  virtual const Map& state() const = 0;
  virtual const Value& config() const = 0;

  virtual void read_into(const TensorReads& reads) = 0;

  // Reads a range of the tensor's bytes in row-major order. The range must start at a multiple of 1 MiB, and
  // end at such a multiple or at the tensor's end.
  virtual void read(const SavedTensor& tensor, std::uint64_t first_byte, std::span<std::byte> packed) = 0;

  // Says which tensors read() will be asked for, in that order. It speeds up a checkpoint in a mirror.
  virtual void expect(const std::vector<SavedTensor>& /*tensors*/) {}

  // Runs the checks that reading does not make by itself. Our own format needs none.
  virtual void check(const Tick& /*tick*/) {}
  virtual std::uint64_t bytes_to_check() const { return 0; }

  static Contents& of(const Checkpoint& checkpoint) { return *checkpoint.open_; }
  static Checkpoint to_checkpoint(std::shared_ptr<Contents> contents) {
    return Checkpoint(std::move(contents));
  }

  CheckpointInfo info;
  std::shared_ptr<FileSystem> file_system;  // Set if the files need it to stay alive.
};

}  // namespace ckpt::internal
