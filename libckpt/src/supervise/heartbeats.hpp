#pragma once

#include <optional>
#include <set>
#include <string>
#include <vector>

#include "store/heartbeat.hpp"

namespace ckpt::internal {

// Reads the heartbeats of the trainers that start after its construction, and are not known to have died.
class NewHeartbeats {
 public:
  explicit NewHeartbeats(const Context& context);

  std::vector<Heartbeat> of_all_ranks() const;
  std::optional<Heartbeat> of_leader() const;

 private:
  bool counts(const Heartbeat& heartbeat) const;

  const Context& context_;
  std::set<std::pair<std::string, std::int64_t>> old_;  // The token and beat of each earlier heartbeat.
};

}  // namespace ckpt::internal
