#pragma once

#include <chrono>
#include <cstdint>
#include <optional>
#include <string>

namespace ckpt {

enum class BestMode { min, max };

// Which checkpoints stay: any that one rule keeps. With nothing set, nothing is deleted. Zero switches a
// rule off, except for `keep_emergency` and `keep_abandoned_for`.
struct Retention {
  std::optional<std::int64_t> keep_last{};       // the newest N that are not emergency snapshots
  std::optional<std::int64_t> major_every{};     // steps that divide by this are saved, and stay
  std::optional<std::int64_t> keep_major{};      // thins majors to the newest N
  std::optional<std::int64_t> keep_emergency{};  // 2 if unset
  std::optional<std::int64_t> keep_best{};
  std::optional<std::string> best_metric{};                  // "loss" if unset
  std::optional<BestMode> best_mode{};                       // min if unset
  std::optional<std::chrono::seconds> keep_within{};         // of the newest checkpoint, not of now
  std::optional<std::chrono::seconds> keep_abandoned_for{};  // from the rollback; 7 days if unset
  std::optional<std::uint64_t> max_bytes{};                  // never takes a major or a best
  std::optional<std::int64_t> keep_spikes{};  // the last good one before each of N loss spikes; 3 if unset

  bool operator==(const Retention&) const = default;
};

}  // namespace ckpt
