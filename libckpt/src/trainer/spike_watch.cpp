#include "trainer/spike_watch.hpp"

#include <algorithm>
#include <cmath>
#include <span>
#include <sstream>
#include <utility>

#include "base/names.hpp"
#include "events/events.hpp"
#include "events/thinning.hpp"
#include "store/spikes.hpp"

namespace ckpt::internal {
namespace {

constexpr std::size_t log_head_bytes = std::size_t{16} << 10;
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

// The first losses tell what the run has learned since. A thinned log keeps some of them.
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

std::pair<const char*, std::string> event_and_detail(const SpikeNews& news) {
  const Spike& spike = news.spike;
  if (news.kind == SpikeNews::Kind::begun) return {"spike", describe_spike(spike)};
  if (news.kind == SpikeNews::Kind::diverged)
    return {"diverged", fmt::format("the run has diverged: {}, and it has stayed up", describe_spike(spike))};
  return {"recovered", fmt::format("the loss has come back from the divergence at step {}", spike.step)};
}

void record(const SpikeNews& news, Catalog& catalog) {
  const Context& context = catalog.context();
  const Spike& spike = news.spike;
  std::string id, outcome = "there is no good checkpoint from before that";
  try {
    id = record_spike(catalog, spike);
    if (!id.empty()) outcome = fmt::format("`ckpt rollback --before-spike` goes back to {}", id);
  } catch (const Error& error) {
    outcome = fmt::format("no checkpoint could be held: {}", error.what());
  }
  const auto [name, detail] = event_and_detail(news);
  if (news.kind != SpikeNews::Kind::recovered_from_divergence) context.log.warn("{}; {}", detail, outcome);
  Json event = new_event(name, context.now());
  if (!id.empty()) event["id"] = id;
  event["step"] = spike.step;
  event["detail"] = detail;
  std::vector<Json> events(news.is_first && news.spike.has_diverged ? 2 : 1, event);
  if (news.is_first) events.front()["event"] = "spike";  // The report and a repair look for this one.
  append_events(context, events);
}

}  // namespace

std::map<std::int64_t, double> SpikeWatch::recent_losses(std::int64_t last_step) const {
  if (log_every_ == 0 || last_step <= 0) return {};
  auto losses = logged_losses(context_, last_step, log_tail_bytes);
  // After a long rollback, the end of the log holds only later steps, so the whole log is read.
  const std::int64_t wanted = std::min<std::int64_t>(last_step / log_every_, LossHistory::window);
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
  if (step > 0) rule_.set_first_losses(first_losses(context_));
  const std::map<std::int64_t, double> losses = recent_losses(step);
  // A spike from before these losses has long been judged, and its baseline no longer fits them.
  if (newest && !newest->has_diverged && (losses.empty() || newest->step < losses.begin()->first))
    newest.reset();
  std::optional<SpikeNews> verdict;  // The last start may have ended before it had recorded this.
  bool is_resumed = false;
  for (const auto& [at, loss] : losses) {
    if (newest && !is_resumed && at >= newest->step) {
      rule_.resume_spike(*newest);
      is_resumed = true;
    }
    const auto news = rule_.observe(at, loss);
    if (is_resumed && news && news->kind != SpikeNews::Kind::begun && news->spike.step == newest->step)
      verdict = news;
  }
  if (!newest) return;
  if (!is_resumed) rule_.resume_spike(*newest);
  if (verdict && verdict->spike.has_diverged != newest->has_diverged) report(*verdict);
}

void SpikeWatch::observe(std::int64_t step, double loss) {
  if (const auto news = rule_.observe(step, loss)) report(*news);
}

// The checkpoint that is being written may be the last good one, so the record waits for its commit.
void SpikeWatch::report(const SpikeNews& news) {
  publisher_.when_idle([news](StoreWriter& writer) { record(news, writer.catalog()); });
}

}  // namespace ckpt::internal
