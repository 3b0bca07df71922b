#include "trainer/spike_watch.hpp"

#include <algorithm>
#include <utility>

#include "events/events.hpp"
#include "events/thinning.hpp"
#include "store/spikes.hpp"

namespace ckpt::internal {
namespace {

constexpr std::uint64_t log_tail_bytes = std::uint64_t{256} << 10;

std::map<std::int64_t, double> logged_losses(const Context& context, std::int64_t last_step,
                                             std::uint64_t bytes) {
  std::map<std::int64_t, double> losses;
  try {
    for (const Json& event : EventReader(context, bytes).next()) {
      const auto step = step_in(event);
      const auto loss = number_in(event, "loss");
      if (step && loss && *step <= last_step && text_in(event, "event") == "step") losses[*step] = *loss;
    }
  } catch (const Error&) {
    // Ignored: the rule then learns the usual loss from the coming steps.
  }
  return losses;
}

void hold_before(const Spike& spike, Catalog& catalog) {
  const Context& context = catalog.context();
  std::string id, outcome = "there is no good checkpoint from before that";
  try {
    id = record_spike(catalog, spike);
    if (!id.empty()) outcome = fmt::format("`ckpt rollback --before-spike` goes back to {}", id);
  } catch (const Error& error) {
    outcome = fmt::format("no checkpoint could be held: {}", error.what());
  }
  context.log.warn("{}; {}", describe_spike(spike), outcome);
  Json event = new_event("spike", context.now());
  if (!id.empty()) event["id"] = id;
  event["step"] = spike.step;
  event["detail"] = describe_spike(spike);
  append_events(context, std::vector<Json>(1, event));
}

}  // namespace

std::map<std::int64_t, double> SpikeWatch::recent_losses(std::int64_t last_step) const {
  if (log_every_ == 0 || last_step <= 0) return {};
  auto losses = logged_losses(context_, last_step, log_tail_bytes);
  // After a long rollback, the end of the log holds only later steps, so the whole log is read.
  const std::int64_t wanted = std::min<std::int64_t>(last_step / log_every_, SpikeRule::window);
  return std::ssize(losses) >= wanted ? std::move(losses)
                                      : logged_losses(context_, last_step, max_event_bytes);
}

void SpikeWatch::restart(std::int64_t step) {
  std::optional<Spike> newest;
  try {
    newest = publisher_.with_writer(
        [&](StoreWriter& writer) { return roll_back_spikes_after(writer.catalog(), step); });
  } catch (const Error& error) {
    context_.log.warn("{}", error.what());  // A full disk must not stop a resume.
  }
  rule_ = {};
  for (const auto& [at, loss] : recent_losses(step)) {
    if (newest && at >= newest->step) {
      rule_.resume_spike(*newest);
      newest.reset();
    }
    rule_.observe(at, loss);
  }
  if (newest) rule_.resume_spike(*newest);
}

// The checkpoint that is being written may be the last good one, so the record waits for its commit.
void SpikeWatch::observe(std::int64_t step, double loss) {
  if (const auto spike = rule_.observe(step, loss))
    publisher_.when_idle([spike = *spike](StoreWriter& writer) { hold_before(spike, writer.catalog()); });
}

}  // namespace ckpt::internal
