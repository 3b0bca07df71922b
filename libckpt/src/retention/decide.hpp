#pragma once

#include <chrono>
#include <cstddef>
#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "ckpt/metadata.hpp"
#include "ckpt/retention.hpp"
#include "retention/disk_use.hpp"

// Decides which checkpoints a policy keeps. These functions do no I/O.
namespace ckpt::internal {

inline constexpr std::chrono::days spike_hold{7};

// A folder that has changed more recently than this may still be being copied.
inline constexpr std::chrono::days settling_time{1};

// What retention needs to know about one checkpoint. A checkpoint is sound if it is not known to be
// damaged. It is good if it is also finite and not suspect.
struct Candidate {
  std::int64_t step = 0;
  Kind kind = Kind::minor;
  Timestamp timestamp{};
  std::uint64_t bytes = 0;
  bool sound = true;
  bool good = true;
  bool alarm = false;
  bool is_resume_point = true;  // All ranks saved it, between two steps.
  bool pinned = false;
  std::optional<Timestamp> abandoned_at{};  // When it was rolled back. Empty on the live line.
  std::optional<double> score{};            // The value of the policy's metric.
  bool score_unreadable = false;
  std::span<const SharedFile> shared{};  // The hard-linked files that `bytes` includes.
  std::optional<Timestamp> spike_at{};   // Set if it is the last good one before a loss spike.
  bool is_rewind_target = false;

  // These three describe a checkpoint that is not sound. It is partial if files are short or missing, as in a
  // copy that is under way. Otherwise it has a wrong checksum.
  bool partial = false;
  bool kind_is_known = true;
  Timestamp changed{};  // When its folder or a file in it last changed.

  bool lacks_values = false;  // Some of the state could not be stored.

  // In a mirrored run, these keep a checkpoint on the local disk until it has arrived.
  bool is_unsent = false;
  bool must_be_sent = false;  // It is the target of a rollback, or is on its way. A major needs no such mark.
};

// Says why a checkpoint is kept or deleted. The order matters: if several rules keep a checkpoint, the first
// reason in this list is reported.
enum class Reason : std::uint8_t {
  no_policy,
  pinned,
  major,
  best,
  newest_sound,
  newest_good,
  newest_with_all_values,
  before_alarm,
  before_spike,
  for_diagnosis,
  awaits_score,
  may_be_copied,
  may_be_needed,
  none_is_good,
  awaits_mirror,
  // These keep a checkpoint, unless it must go to meet max_bytes.
  last,
  emergency,
  within,
  no_window,
  recently_abandoned,
  // These delete a checkpoint.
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
  std::vector<Reason> reasons;  // One for each candidate.

  // The positions of the kept checkpoints that count toward a limit such as keep_last, newest first. If one
  // of them were damaged, another checkpoint would be kept in its place.
  std::vector<std::size_t> relied_on;

  // The positions of the partial checkpoints that have stopped changing, and that no prune will ever delete.
  std::vector<std::size_t> stranded{};

  std::uint64_t bytes_over_budget = 0;
  bool metric_missing = false;
};

// `candidates` are in the order in which they were written.
Verdict decide(std::span<const Candidate> candidates, const Retention& policy, Timestamp now);

// Returns the positions of the good checkpoints on the live line, best first. Those whose score is missing or
// NaN are left out.
std::vector<std::size_t> rank(std::span<const Candidate> candidates, const Retention& policy);

// Returns the position of the one checkpoint that the verdict leaves to resume from, if it leaves only one
// and deletes others. File sizes can't show a flipped bit, so the caller reads that checkpoint in full before
// it deletes the others.
std::optional<std::size_t> sole_survivor(std::span<const Candidate> candidates, const Verdict& verdict);

// Returns the value of the policy's metric, if the checkpoint has it.
std::optional<double> score_of(const Metadata& metadata, const Retention& policy);

inline std::string best_metric(const Retention& policy) { return policy.best_metric.value_or("loss"); }

}  // namespace ckpt::internal
