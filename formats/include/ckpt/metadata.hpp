#pragma once

#include <chrono>
#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <string_view>

namespace ckpt {

// Where a run stands. `epoch` and `batch_index` name the next batch to train.
struct Progress {
  std::int64_t step = 0;  // finished optimizer steps
  std::int64_t epoch = 0;
  std::int64_t batch_index = 0;
  std::int64_t samples = 0;        // of all ranks, since the run began
  std::int64_t epoch_samples = 0;  // of all ranks, since this epoch began

  // Set by resume(). In a checkpoint, `world_size` is the number of ranks that saved it.
  std::int64_t world_size = 1;
  std::int64_t rank = 0;

  // Call once after each optimizer step, with this rank's samples. Counting them keeps the place in the
  // data right when the batch size or the number of ranks changes.
  void advance(std::int64_t step_samples = 0, std::int64_t batches = 1) {
    ++step;
    batch_index += batches;
    samples += step_samples * world_size;
    epoch_samples += step_samples * world_size;
  }

  void next_epoch() {
    ++epoch;
    batch_index = 0;
    epoch_samples = 0;
  }

  bool operator==(const Progress&) const = default;
};

enum class Kind { minor, major, emergency };
std::string_view name_of(Kind kind);

using Metrics = std::map<std::string, double>;
using Timestamp = std::chrono::time_point<std::chrono::system_clock, std::chrono::microseconds>;

// What a checkpoint says about itself, apart from the state tree.
struct Metadata {
  Progress at{};
  std::optional<double> loss{};
  Metrics metrics{};
  Timestamp timestamp{};
  Kind kind = Kind::minor;
  std::string reason{};                    // why it was taken
  std::int64_t micro_batch_size = 0;       // for the next step; 0 if not in use
  std::int64_t full_micro_batch_size = 0;  // what the trainer asked for
  bool finite = true;                      // no tensor holds NaN, and the loss is finite
  bool alarm = false;                      // taken while a health alarm was raised
  std::string suspect{};                   // why its values may be wrong; empty if they are trusted
  bool first_rank_only = false;  // taken by a record() on rank 0 alone, without the other ranks' own state
};

}  // namespace ckpt
