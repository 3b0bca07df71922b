#pragma once

#include <cstdint>
#include <optional>
#include <utility>
#include <vector>

#include "formats/native/window.hpp"

// The live line is the chain of checkpoints that a run resumes from, without the branches that rollbacks have
// abandoned. This file computes it from sequence numbers alone, with no I/O.
namespace ckpt::internal {

// A rollback or its undo. Checkpoints from number `first` on continue from number `parent`, and not from the
// one that was the latest.
struct Move {
  std::int64_t first = 0;
  std::int64_t parent = 0;
  std::int64_t previous_latest = 0;
  bool undo = false;
  Timestamp time{};
  Windows windows{};  // All the data that the line leaves out from here on.

  bool operator==(const Move&) const = default;
};

// The set of sequence numbers on a live line.
class Line {
 public:
  // Builds the line as it was after the first `count` moves.
  Line(const std::vector<Move>& moves, std::size_t count);
  explicit Line(const std::vector<Move>& moves) : Line(moves, moves.size()) {}

  bool contains(std::int64_t sequence) const;

 private:
  std::vector<std::pair<std::int64_t, std::int64_t>> ranges_;  // Inclusive, newest first.
};

// Returns when a checkpoint that is off the live line last left it.
Timestamp time_abandoned(const std::vector<Move>& moves, std::int64_t sequence);

// Returns the position in `moves` of the newest rollback that has not been undone.
std::optional<std::size_t> rollback_to_undo(const std::vector<Move>& moves);

}  // namespace ckpt::internal
