#include "manager/run.hpp"
#include "store/spikes.hpp"

namespace ckpt::internal {

void Run::note(std::string_view event, std::string_view detail) const {
  if (leads()) note_event(context_, event, "", detail);
}

void Run::restart_journal(std::int64_t step) {
  if (!leads()) return;
  std::optional<Spike> newest;
  try {
    newest =
        saver_.with_writer([&](StoreWriter& writer) { return leave_spikes_after(writer.catalog(), step); });
  } catch (const Error& error) {
    context_.log.warn("{}", error.what());  // a full disk must not stop a resume
  }
  journal_.restart(step, newest);
}

void Run::hold_before(const Spike& spike) {
  std::string id, outcome = "there is no good checkpoint from before that";
  try {
    id = saver_.with_writer([&](StoreWriter& writer) { return record_spike(writer.catalog(), spike); });
    if (!id.empty()) outcome = fmt::format("`ckpt rollback --before-spike` goes back to {}", id);
  } catch (const Error& error) {
    outcome = fmt::format("no checkpoint could be held: {}", error.what());
  }
  context_.log.warn("{}; {}", describe_spike(spike), outcome);
  Json event = new_event("spike", context_.now());
  if (!id.empty()) event["id"] = id;
  event["step"] = spike.step;
  event["detail"] = describe_spike(spike);
  append_events(context_, std::vector<Json>(1, event));
}

}  // namespace ckpt::internal
