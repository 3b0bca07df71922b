#pragma once

#include <cstdint>
#include <filesystem>
#include <functional>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "ckpt/store.hpp"

// Between checkpoints of any format: Store::open takes another tool's file as well as one of ours.
// All three functions stream, and hold a few buffers of 16 MiB however large the tensors are.
namespace ckpt {

// Told of the bytes dealt with so far. If it throws, the work is given up and leaves nothing behind.
using ProgressReport = std::function<void(std::uint64_t done, std::uint64_t total)>;

struct ImportOptions {
  std::optional<std::int64_t> step{};  // by default from the file, else from its name
  bool major = false;
  std::vector<std::pair<std::string, Checkpoint>> parts{};  // from further files, such as "optimizer"
  Logger log{};
  ProgressReport progress{};
};

// Adds `source` to the run in `directory` as its latest checkpoint, with the usual names for the weights
// and the optimizer turned into "model" and "optimizer". Durable on return.
CheckpointInfo import_checkpoint(const Checkpoint& source, const std::filesystem::path& directory,
                                 const ImportOptions& options = {});

struct ExportOptions {
  std::vector<std::string> only{};  // parts, or paths within them such as "model.head"
  std::optional<DType> dtype{};     // for tensors of 16- to 64-bit floats
  bool force = false;               // replace a file that is there
  Logger log{};
  ProgressReport progress{};
};

// The extension chooses the format: .safetensors, or .pt, .pth, .bin or .ckpt for torch.load. The file
// appears whole or not at all. Returns its size.
std::uint64_t export_checkpoint(const Checkpoint& source, const std::filesystem::path& file,
                                const ExportOptions& options = {});

struct Difference {
  std::string name{};
  std::optional<std::string> first{};  // described; absent if only the other has it
  std::optional<std::string> second{};
  std::optional<double> largest_change{};  // for tensors of one shape; NaN if one has NaN and the other not
};

struct DiffOptions {
  std::vector<std::string> only{};
  ProgressReport progress{};
};

// Every tensor and value of the states that is not the same bit for bit, under the names that an import
// would give. Metadata, such as step and loss, is not compared.
std::vector<Difference> diff(const Checkpoint& first, const Checkpoint& second,
                             const DiffOptions& options = {});

}  // namespace ckpt
