#include "store/lineage.hpp"

#include <algorithm>
#include <limits>

namespace ckpt::internal {

Line::Line(const std::vector<Move>& moves, std::size_t count) {
  std::int64_t newest = std::numeric_limits<std::int64_t>::max();
  while (count-- > 0) {
    if (moves[count].first > newest) continue;  // The line does not pass through this branch.
    ranges_.emplace_back(moves[count].first, newest);
    newest = moves[count].parent;
  }
  ranges_.emplace_back(0, newest);
}

bool Line::contains(std::int64_t sequence) const {
  return std::ranges::any_of(ranges_,
                             [&](const auto& it) { return it.first <= sequence && sequence <= it.second; });
}

Timestamp time_abandoned(const std::vector<Move>& moves, std::int64_t sequence) {
  std::size_t move = moves.size() - 1;
  while (move > 0 && !Line(moves, move).contains(sequence)) --move;
  return moves[move].time;
}

std::optional<std::size_t> rollback_to_undo(const std::vector<Move>& moves) {
  int undone = 0;
  for (std::size_t move = moves.size(); move-- > 0;) {
    if (moves[move].undo) {
      ++undone;
    } else if (undone-- == 0) {
      return move;
    }
  }
  return std::nullopt;
}

}  // namespace ckpt::internal
