#include "supervise/stall_watch.hpp"

#include <fmt/ranges.h>

#include <algorithm>
#include <map>
#include <utility>

#include "ranks/team.hpp"

namespace ckpt::internal {
namespace {

// Work that neither moves data nor touches new memory may be a busy wait, so it counts for this many
// timeouts.
constexpr double timeouts_of_spinning = 10;
constexpr double page_faults_of_work = 100;

}  // namespace

double StallWatch::interval_for(double timeout_seconds) {
  return std::clamp(timeout_seconds / 10, 0.1, 10.0);
}

bool StallWatch::observe(double seconds, const std::vector<Heartbeat>& ranks,
                         const std::function<Activity()>& activity) {
  watched_seconds_ +=
      std::min(seconds - std::exchange(last_look_, seconds), 2 * interval_for(timeout_seconds_));
  const double now = watched_seconds_;
  decltype(last_seen_) seen;
  seen.reserve(ranks.size());
  for (const Heartbeat& it : ranks) {
    seen.emplace_back(it.token, it.step, it.work);
    Beat& newest = beats_.try_emplace(it.token, it.beat, now).first->second;
    if (newest.number != it.beat) newest = {it.beat, now};
  }
  if (seen != std::exchange(last_seen_, seen)) last_progress_ = now;

  if (ranks.empty() || !std::ranges::all_of(ranks, &Heartbeat::has_stepped)) {
    const Activity done = activity();
    if (done.is_moving_data() || (done.is_computing() && done.page_faults >= page_faults_of_work))
      last_progress_ = now;
    if (done.is_computing() || done.has_main_io) last_busy_ = now;
  }
  // A step may have ended just after a beat, and that beat may have come just after a look.
  const double limit = timeout_seconds_ + 2 * interval_for(timeout_seconds_);
  return now - std::max(last_progress_, last_busy_) > limit ||
         now - last_progress_ > timeouts_of_spinning * timeout_seconds_ + limit - timeout_seconds_;
}

std::string StallWatch::describe(const std::vector<Heartbeat>& ranks) const {
  if (ranks.empty()) return "no Manager has the run open";
  std::map<std::pair<std::int64_t, std::string>, std::vector<int>> groups;
  for (const Heartbeat& it : ranks) {
    // A process that is frozen, or whose host is gone, may have got further than its last beat says.
    const bool is_silent = watched_seconds_ - beats_.at(it.token).first_seen > timeout_seconds_ / 2;
    const char* how = is_silent        ? "answering at or after"
                      : it.is_busy     ? "while saving or resuming at"
                      : it.has_stepped ? "after"
                                       : "before going on from";
    groups[{it.step, how}].push_back(static_cast<int>(it.rank));
  }
  std::vector<std::string> parts;
  parts.reserve(groups.size());
  for (const auto& [where, members] : groups)
    parts.push_back(fmt::format("{} stopped {} step {}", rank_list(members), where.second, where.first));
  return fmt::to_string(fmt::join(parts, ", "));
}

}  // namespace ckpt::internal
