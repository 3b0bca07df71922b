#pragma once

#include <chrono>
#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <string_view>

namespace ckpt {

// The position of a run in its training. `epoch` and `batch_index` name the next batch to train on.
struct Progress {
  std::int64_t step = 0;  // finished optimizer steps
  std::int64_t epoch = 0;
  std::int64_t batch_index = 0;
  std::int64_t samples = 0;        // samples that all ranks have trained on since the run began
  std::int64_t epoch_samples = 0;  // samples that all ranks have trained on since this epoch began

  // Manager::resume() sets these two. In a checkpoint, `world_size` is the number of ranks that saved it.
  std::int64_t world_size = 1;
  std::int64_t rank = 0;

  // Call this once after each optimizer step, with the number of samples that this rank trained on. The
  // sample counts keep the position in the data right when the batch size or the number of ranks changes.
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

// The kind of a checkpoint decides which retention rules apply to it. A minor is a routine checkpoint, and a
// major is meant to stay. An emergency checkpoint is taken outside the schedule because the run is in danger,
// as when memory is about to run out.
enum class Kind { minor, major, emergency };
std::string_view name_of(Kind kind);

using Metrics = std::map<std::string, double>;
using Timestamp = std::chrono::time_point<std::chrono::system_clock, std::chrono::microseconds>;

// Everything that a checkpoint records about itself, apart from the state tree.
struct Metadata {
  Progress at{};
  std::optional<double> loss{};
  Metrics metrics{};
  Timestamp timestamp{};
  Kind kind = Kind::minor;
  std::string reason{};                    // why the checkpoint was taken
  std::int64_t micro_batch_size = 0;       // the size for the next step; 0 means the whole batch
  std::int64_t full_micro_batch_size = 0;  // the size that the trainer asked for, before any reduction
  bool finite = true;                      // no tensor holds NaN, and the loss is finite
  bool alarm = false;                      // taken while a health alarm was raised
  std::string suspect{};                   // why its values may be wrong; empty if they are trusted

  // True if rank 0 saved the checkpoint alone, in Manager::record(). It then lacks the per-rank state of the
  // other ranks.
  bool first_rank_only = false;

  // True if it was saved while gradients were being accumulated, or while other weights were swapped in to be
  // evaluated. It can be the best checkpoint, but training does not go on exactly from it.
  bool mid_step = false;
};

}  // namespace ckpt
