#pragma once

#include <cstdint>
#include <filesystem>
#include <functional>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "ckpt/store.hpp"

// Import, export and comparison of checkpoints. A source may be in any supported format, because Store::open
// takes another tool's file as well as a libckpt checkpoint. All three functions stream their data: they hold
// a few buffers of 16 MiB, however large the tensors are.
namespace ckpt {

// A callback that receives the number of bytes processed so far. If it throws, the operation is cancelled and
// leaves nothing behind.
using ProgressReport = std::function<void(std::uint64_t done, std::uint64_t total)>;

struct ImportOptions {
  std::optional<std::int64_t> step{};  // by default, the step in the file, or else the one in its name
  bool major = false;

  // Further files to import with the source, each with the name of the part that it holds, such as
  // "optimizer".
  std::vector<std::pair<std::string, Checkpoint>> parts{};

  Logger log{};
  ProgressReport progress{};

  // If true, nothing is changed. The log is warned of each checkpoint that would be pinned or deleted.
  bool dry_run = false;
};

// Adds `source` to the run in `directory` as its latest checkpoint. The names that other tools commonly give
// the weights and the optimizer become "model" and "optimizer". The new checkpoint is durable on return. If
// it lacks parts or tensors that the run's newest good checkpoint has, that one is pinned.
CheckpointInfo import_checkpoint(const Checkpoint& source, const std::filesystem::path& directory,
                                 const ImportOptions& options = {});

struct ExportOptions {
  // The parts to export, or paths within them such as "model.head" or "*.lora_*".
  std::vector<std::string> only{};
  std::optional<DType> dtype{};  // the type that tensors of 16- to 64-bit floats are cast to
  bool force = false;            // replace the file if it exists
  Logger log{};
  ProgressReport progress{};
  std::optional<std::uint64_t> max_shard_bytes{};  // for a folder; the default is 5 GB
};

// Writes `source` to `file` and returns the file's size. The extension chooses the format: .safetensors, or
// one of .pt, .pth, .bin and .ckpt for torch.load. The file appears whole or not at all.
//
// If `file` ends in a slash or is a directory, it gets what from_pretrained() opens: one model's weights as
// safetensors with their index, and its configuration. Of a PEFT model, that is the adapter alone.
std::uint64_t export_checkpoint(const Checkpoint& source, const std::filesystem::path& file,
                                const ExportOptions& options = {});

struct Difference {
  std::string name{};

  // The value in each checkpoint, as text. It is absent if only the other checkpoint has this name.
  std::optional<std::string> first{};
  std::optional<std::string> second{};

  // The largest absolute difference between two elements, for numeric tensors of the same shape. It is NaN if
  // an element is NaN in one tensor and not in the other.
  std::optional<double> largest_change{};
};

struct DiffOptions {
  std::vector<std::string> only{};
  ProgressReport progress{};
};

// Returns every tensor and value that is not the same, bit for bit, in the two states. They are named as an
// import would name them. Metadata, such as the step and the loss, is not compared.
std::vector<Difference> diff(const Checkpoint& first, const Checkpoint& second,
                             const DiffOptions& options = {});

}  // namespace ckpt
