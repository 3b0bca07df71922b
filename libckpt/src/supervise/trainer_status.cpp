#include "supervise/trainer_status.hpp"

#include <string>

#include "ckpt/error.hpp"
#include "events/event.hpp"
#include "store/catalog.hpp"

namespace ckpt::internal {

void TrainerStatus::refresh() {
  try {
    for (const Json& event : events_.next()) {
      const std::string name = text_in(event, "event");
      if (name == "resumed") preempted = out_of_memory = false;
      preempted |= name == "preempted";
      out_of_memory |= name == "out of memory";
    }
  } catch (const Error&) {
    // Ignored: the supervisor then relies on the exit code alone.
  }
}

std::optional<CheckpointInfo> last_good_checkpoint(const Context& context) {
  std::optional<CheckpointInfo> last;
  try {
    const Catalog catalog(context);
    for (const Item& item : catalog.items()) {
      if (item.live && item.is_good() && is_resume_point(*item.metadata())) last = catalog.info(item);
    }
  } catch (const Error& error) {
    context.log.warn("{}", error.what());
  }
  return last;
}

}  // namespace ckpt::internal
