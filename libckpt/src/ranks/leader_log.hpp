#pragma once

#include <string_view>
#include <utility>

#include "events/events.hpp"
#include "ranks/team.hpp"

namespace ckpt::internal {

// A log for messages that are the same on all ranks. Only the leader writes, so each message appears once for
// the job.
class LeaderLog {
 public:
  LeaderLog(const Context& context, const Team& team) : context_(context), is_leader_(team.is_leader()) {}

  template <typename... Args>
  void warn(fmt::format_string<Args...> format, Args&&... args) const {
    if (is_leader_) context_.log.warn(format, std::forward<Args>(args)...);
  }

  void event(std::string_view name, std::string_view detail) const {
    if (is_leader_) note_event(context_, name, "", detail);
  }

 private:
  const Context& context_;
  bool is_leader_;
};

}  // namespace ckpt::internal
