#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "ckpt/metadata.hpp"
#include "ckpt/retention.hpp"
#include "retention/disk_use.hpp"

// Retention as a pure function.
namespace ckpt::internal {

inline constexpr std::chrono::days spike_hold{7};

// A committed checkpoint of this store.
struct Candidate {
  std::int64_t step = 0;
  Kind kind = Kind::minor;
  Timestamp timestamp{};
  std::uint64_t bytes = 0;
  bool sound = true;
  bool good = true;
  bool alarm = false;
  bool first_rank_only = false;
  bool pinned = false;
  std::optional<Timestamp> abandoned_at{};  // empty on the live line
  std::optional<double> score{};            // by the policy's metric
  bool score_unreadable = false;
  std::span<const SharedFile> shared{};  // among its bytes
  std::optional<Timestamp> spike_at{};   // it is the last good one before a loss spike
  bool is_rewind_target = false;
};

// Where several rules keep a checkpoint, the first of these is given.
enum class Reason : std::uint8_t {
  no_policy,
  pinned,
  major,
  best,
  newest_sound,
  newest_good,
  before_alarm,
  before_spike,
  for_diagnosis,
  awaits_score,
  // max_bytes may give these up:
  last,
  emergency,
  within,
  no_window,
  recently_abandoned,
  // Deleted:
  outside_window,
  old_major,
  old_emergency,
  old_damaged,
  long_abandoned,
  over_budget,
};

inline bool keeps(Reason reason) { return reason < Reason::outside_window; }
std::string explain(Reason reason, const Retention& policy);

struct Verdict {
  std::vector<Reason> reasons;  // one per candidate

  // Those that fill a counted slot, newest first. Were one damaged, another would stay in its place.
  std::vector<std::size_t> relied_on;

  std::uint64_t bytes_over_budget = 0;
  bool metric_missing = false;
};

// `candidates` are in the order in which they were written.
Verdict decide(std::span<const Candidate> candidates, const Retention& policy, Timestamp now);

// Best first. Only good live checkpoints with a score that is not NaN.
std::vector<std::size_t> rank(std::span<const Candidate> candidates, const Retention& policy);

// Returns the position of the one checkpoint that the verdict leaves to resume from, if it leaves only one
// and deletes others. Sizes can't show a flipped bit, so that one is read in full before the others are
// deleted.
std::optional<std::size_t> sole_survivor(std::span<const Candidate> candidates, const Verdict& verdict);

// Returns the value of the policy's metric, if the checkpoint has it.
std::optional<double> score_of(const Metadata& metadata, const Retention& policy);

inline std::string best_metric(const Retention& policy) { return policy.best_metric.value_or("loss"); }

}  // namespace ckpt::internal
