#include "trainer/logged_losses.hpp"

#include <algorithm>
#include <cmath>
#include <span>
#include <sstream>

#include "base/names.hpp"
#include "events/events.hpp"
#include "events/history.hpp"
#include "events/thinning.hpp"
#include "formats/text/time.hpp"
#include "health/loss_history.hpp"

namespace ckpt::internal {
namespace {

constexpr std::size_t log_head_bytes = std::size_t{16} << 10;
constexpr std::uint64_t log_tail_bytes = std::uint64_t{256} << 10;

std::vector<Json> last_events(const Context& context, std::uint64_t bytes) {
  try {
    return EventReader(context, bytes).next();
  } catch (const Error&) {
    return {};
  }
}

auto is_named(const char* name) {
  return [name](const Json& event) { return text_in(event, "event") == name; };
}

Timestamp time_of(const Json& event) { return parse_timestamp(text_in(event, "time")).value_or(Timestamp{}); }

// Only the save of the checkpoint that has just been resumed tells for sure which branch led to it.
bool has_save_of_resumed(const std::vector<Json>& events) {
  const auto resumed = std::find_if(events.rbegin(), events.rend(), is_named("resumed"));
  return resumed != events.rend() && std::ranges::any_of(events, [&](const Json& it) {
           return is_named("saved")(it) && text_in(it, "id") == text_in(*resumed, "id");
         });
}

// A mirror's log may be older than its checkpoints. If it ends before the last rollback, its last losses may
// be those of a spike that the run has since gone back from. Returns the last step that is free of those.
std::int64_t last_trusted_step(const std::vector<Json>& events, const StoreState& state, std::int64_t step) {
  const auto last = std::find_if(events.rbegin(), events.rend(), is_named("step"));
  if (last == events.rend() || state.moves.empty() || time_of(*last) >= state.moves.back().time) return step;
  const auto start = std::find_if(last, events.rend(), is_named("resumed"));
  for (const SpikeRecord& it : state.spikes) {
    if (it.rolled_back && (start == events.rend() || it.time >= time_of(*start)))
      step = std::min(step, it.spike.step - 1);
  }
  return step;
}

std::map<std::int64_t, double> live_losses(const std::vector<Json>& events, std::int64_t last_step) {
  History history;
  history.add(events);
  std::map<std::int64_t, double> losses;
  for (const auto& [step, loss] : history.live_loss()) {
    if (step <= last_step) losses[step] = loss;
  }
  return losses;
}

}  // namespace

std::map<std::int64_t, double> recent_losses(const Context& context, const StoreState& state,
                                             std::int64_t last_step, std::int64_t log_every) {
  if (log_every == 0 || last_step <= 0) return {};
  std::vector<Json> events = last_events(context, log_tail_bytes);
  // After a long rollback, the end of the log holds only other steps, so the whole log is read.
  const std::int64_t wanted = std::min<std::int64_t>(last_step / log_every, LossHistory::window);
  if (auto losses = live_losses(events, last_step);
      std::ssize(losses) >= wanted && has_save_of_resumed(events))
    return losses;
  events = last_events(context, max_event_bytes);
  return live_losses(events,
                     has_save_of_resumed(events) ? last_step : last_trusted_step(events, state, last_step));
}

std::vector<double> first_losses(const Context& context) {
  std::vector<double> losses;
  try {
    std::string head(log_head_bytes, '\0');
    head.resize(read_all(*context.fs->open(context.directory / events_name), 0,
                         std::as_writable_bytes(std::span(head))));
    std::istringstream lines(head);
    for (std::string line; losses.size() < LossHistory::first_losses && std::getline(lines, line);) {
      const Json event = parse_event(line);
      const double loss = number_in(event, "loss").value_or(unknown_loss);
      if (std::isfinite(loss) && text_in(event, "event") == "step") losses.push_back(loss);
    }
  } catch (const Error&) {
    // Ignored: the rule then takes the coming losses for the first.
  }
  return losses;
}

}  // namespace ckpt::internal
