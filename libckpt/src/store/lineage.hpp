#pragma once

#include <cstdint>
#include <optional>
#include <utility>
#include <vector>

#include "ckpt/metadata.hpp"

// The live line, as pure arithmetic on sequence numbers.
namespace ckpt::internal {

// Checkpoints from number `first` on continue from number `parent`, not from what was latest.
struct Move {
  std::int64_t first = 0;
  std::int64_t parent = 0;
  std::int64_t previous_latest = 0;  // what was latest
  bool undo = false;
  Timestamp time{};

  bool operator==(const Move&) const = default;
};

class Line {
 public:
  // The line after the first `count` moves.
  Line(const std::vector<Move>& moves, std::size_t count);
  explicit Line(const std::vector<Move>& moves) : Line(moves, moves.size()) {}

  bool contains(std::int64_t sequence) const;

 private:
  std::vector<std::pair<std::int64_t, std::int64_t>> ranges_;  // inclusive, newest first
};

// For a checkpoint off the live line: when it last left it.
Timestamp time_abandoned(const std::vector<Move>& moves, std::int64_t sequence);

// The position of the newest rollback that has not been undone.
std::optional<std::size_t> rollback_to_undo(const std::vector<Move>& moves);

}  // namespace ckpt::internal
