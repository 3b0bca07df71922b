#include "supervise/trainer_status.hpp"

#include <string>

#include "base/names.hpp"
#include "ckpt/error.hpp"
#include "events/event.hpp"
#include "formats/text/time.hpp"
#include "store/catalog.hpp"

namespace ckpt::internal {

std::vector<Alert> TrainerStatus::refresh() {
  std::vector<Alert> alerts;
  try {
    for (const Json& event : events_.next()) {
      const std::string name = text_in(event, "event"), detail = text_in(event, "detail"),
                        id = text_in(event, "id");
      if (name == "resumed") flags_ = {.has_rewound = flags_.has_rewound};
      flags_.preempted |= name == preempted_event;
      flags_.out_of_memory |= name == out_of_memory_event;
      // A resume from a mirror brings the whole log of the run back.
      if (parse_timestamp(text_in(event, "time")).value_or(since_) < since_) continue;
      flags_.wants_restart |= name == restart_event;
      flags_.has_rewound |= name == rewound_event;
      if (name == rewind_failed_event) flags_.rewind_failure = {"gave-up", "giving up: " + detail, id};
      if (name == "spike" || name == "diverged" || name == rewound_event)
        alerts.push_back({name, detail, id});
      if (name == "mirror behind") alerts.push_back({"mirror-behind", detail});
    }
  } catch (const Error&) {
    // Ignored: the supervisor then relies on the exit code alone.
  }
  return alerts;
}

std::optional<CheckpointInfo> last_good_checkpoint(const Context& context) {
  std::optional<CheckpointInfo> last;
  try {
    const Catalog catalog(context);
    for (const Item& item : catalog.items()) {
      if (item.live && item.is_good() && is_resume_point(*item.metadata())) last = catalog.info(item);
    }
    for (const MirroredCheckpoint& it : catalog.live_elsewhere()) {
      if (it.can_resume && (!last || it.step > last->step)) last = {.id = it.id, .step = it.step};
    }
    // On a host other than rank 0's, with no shared disk, only the names of its parts show progress.
    for (const std::string& id : last ? std::vector<std::string>()
                                      : list_if_there(*context.fs, context.directory / parts_folder_name)) {
      if (const auto step = step_in_name(id); step && (!last || *step > last->step))
        last = {.id = id, .step = *step};
    }
  } catch (const Error& error) {
    context.log.warn("{}", error.what());
  }
  return last;
}

}  // namespace ckpt::internal
