#include "supervise/heartbeats.hpp"

#include "base/process_table.hpp"

namespace ckpt::internal {

// With several hosts, another host's ranks may have started already. They count from their next beat on.
NewHeartbeats::NewHeartbeats(const Context& context) : context_(context) {
  for (const Heartbeat& it : read_heartbeats(context)) old_.emplace(it.token, it.beat);
}

bool NewHeartbeats::counts(const Heartbeat& heartbeat) const {
  return !old_.contains({heartbeat.token, heartbeat.beat}) &&
         (heartbeat.host != context_.host || process_exists(heartbeat.pid));
}

std::vector<Heartbeat> NewHeartbeats::of_all_ranks() const {
  std::vector<Heartbeat> all = read_heartbeats(context_);
  std::erase_if(all, [&](const Heartbeat& it) { return !counts(it); });
  return all;
}

std::optional<Heartbeat> NewHeartbeats::of_leader() const {
  const std::optional<Heartbeat> heartbeat = read_heartbeat(context_);
  return heartbeat && counts(*heartbeat) ? heartbeat : std::nullopt;
}

}  // namespace ckpt::internal
