#pragma once

#include <chrono>
#include <cstdint>
#include <optional>
#include <string>

namespace ckpt {

enum class BestMode { min, max };

// The rules that decide which checkpoints stay. A checkpoint stays if any rule keeps it, and if nothing is
// set, nothing is deleted. Zero switches a rule off, except for `keep_emergency` and `keep_abandoned_for`,
// where it means that none is kept. See docs/retention.md.
struct Retention {
  // Keeps the newest N checkpoints that are not emergency snapshots.
  std::optional<std::int64_t> keep_last{};

  // Every step that is a multiple of this is saved as a major checkpoint, which stays.
  std::optional<std::int64_t> major_every{};

  // Keeps only the newest N major checkpoints.
  std::optional<std::int64_t> keep_major{};

  // Keeps the newest N emergency snapshots. The default is 2.
  std::optional<std::int64_t> keep_emergency{};

  // Keeps the N checkpoints with the best value of `best_metric`.
  std::optional<std::int64_t> keep_best{};
  std::optional<std::string> best_metric{};  // "loss" if unset
  std::optional<BestMode> best_mode{};       // min if unset

  // Keeps all checkpoints within this time of the newest one. It does not count from the present, so that
  // pruning can't empty a stopped run.
  std::optional<std::chrono::seconds> keep_within{};

  // Keeps rolled-back checkpoints for this long after the rollback. The default is 7 days.
  std::optional<std::chrono::seconds> keep_abandoned_for{};

  // A disk budget. To meet it, checkpoints that other rules keep are deleted, but never a major or one of the
  // best.
  std::optional<std::uint64_t> max_bytes{};

  // Keeps the last good checkpoint before each of the newest N loss spikes. The default is 3.
  std::optional<std::int64_t> keep_spikes{};

  // In a mirrored run, only the newest N checkpoints stay on the local disk. An older one leaves it once its
  // copy in the mirror has been read back and checked.
  std::optional<std::int64_t> keep_local{};

  bool operator==(const Retention&) const = default;
};

}  // namespace ckpt
