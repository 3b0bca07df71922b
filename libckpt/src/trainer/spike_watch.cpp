#include "trainer/spike_watch.hpp"

#include <algorithm>
#include <cmath>
#include <utility>

#include "events/events.hpp"
#include "store/locks.hpp"
#include "store/rewind.hpp"
#include "trainer/logged_losses.hpp"

namespace ckpt::internal {
namespace {

constexpr std::size_t most_positions = 4096;  // A slow rise may be seen over 2,000 steps after it began.

// Losses are read once a second. With `rewind` they are also read this often, so that a run whose steps are
// very short is not over before its divergence has been seen.
constexpr std::int64_t most_unread_steps = 20;

constexpr std::size_t steps_without_loss = 1000;  // A trainer may pass its loss only now and then.

std::pair<const char*, std::string> event_and_detail(const SpikeNews& news) {
  const Spike& spike = news.spike;
  if (news.kind == SpikeNews::Kind::begun) return {"spike", describe_spike(spike)};
  if (news.kind == SpikeNews::Kind::diverged)
    return {"diverged", fmt::format("the run has diverged: {}, and it has stayed up", describe_spike(spike))};
  return {"recovered", fmt::format("the loss has come back from the divergence at step {}", spike.step)};
}

}  // namespace

// All that the record of a spike needs from the training thread, since it may be written on another.
struct SpikeWatch::Report {
  SpikeNews news;
  WindowSteps plan;
  std::vector<Progress> known;
  bool rewinds;

  // Returns the id that a rollback or a rewind would now go to, or an empty string.
  std::string record(Catalog& catalog) const {
    const Spike& spike = news.spike;
    const Lock lock = lock_store(catalog.context());
    catalog.rescan();  // Another process may have pruned since the last scan.
    StoreState state = catalog.state();
    const Window window = window_with_start_on_record(catalog);
    const GoodCheckpoint held = rewinds ? checkpoint_before(catalog, spike, window)
                                        : last_good_until(catalog, last_step_before(spike));
    // The rewind is recorded as due together with the divergence, in case the trainer ends before making it.
    const bool is_rewind_due = rewinds && spike.has_diverged;
    add_spike(state.spikes, {spike, catalog.context().now(), held.sequence, false, window, is_rewind_due});
    catalog.store_state(std::move(state));
    return rewinds ? held.id
                   : last_good_until(catalog, last_step_before(newest_spike_to_rewind(catalog).spike)).id;
  }

  // After a restart, only the spike's earlier record knows for sure where its window starts.
  Window window_with_start_on_record(const Catalog& catalog) const {
    std::vector<Progress> positions = known;
    for (const SpikeRecord& it : catalog.state().spikes) {
      if (it.window && !it.rolled_back && it.spike.step == news.spike.step && it.window->step == plan.after)
        positions.push_back(position_at(plan.after, it.window->from));
    }
    return window_for(catalog, plan, std::move(positions));
  }

  void record_and_log(Catalog& catalog) const {
    const Context& context = catalog.context();
    std::string id, outcome = "there is no good checkpoint from before that";
    try {
      id = record(catalog);
      if (!id.empty())
        outcome = rewinds ? "a rewind goes back to " + id
                          : fmt::format(
                                "`ckpt rollback DIR --before-spike` goes back to {}; add --skip-data if bad "
                                "data was the cause",
                                id);
    } catch (const Error& error) {
      outcome = fmt::format("no checkpoint could be held: {}", error.what());
    }
    const auto [name, detail] = event_and_detail(news);
    if (news.kind != SpikeNews::Kind::recovered_from_divergence) context.log.warn("{}; {}", detail, outcome);
    Json event = new_event(name, context.now());
    if (!id.empty()) event["id"] = id;
    event["step"] = news.spike.step;
    event["detail"] = detail;
    std::vector<Json> events(news.is_first && news.spike.has_diverged ? 2 : 1, event);
    if (news.is_first) events.front()["event"] = "spike";  // The report and a repair look for this one.
    append_events(context, events);
  }
};

void SpikeWatch::restart(const Progress& at, Windows windows) {
  std::optional<SpikeRecord> record;
  StoreState state;
  try {
    publisher_.with_writer([&](StoreWriter& writer) {
      record = roll_back_spikes_after(writer.catalog(), at.step);
      state = writer.catalog().state();
    });
  } catch (const Error& error) {
    context_.log.warn("{}", error.what());  // A full disk must not stop a resume.
  }
  rule_ = {};
  windows_ = std::move(windows);
  // After the last try a divergence stops the run, so the rule then takes its usual time to decide.
  std::set<std::int64_t> window_steps;
  for (const Window& it : windows_) {
    if (options_.rewind && it.tries < most_tries) window_steps.insert(it.step);
  }
  rule_.set_window_steps(std::move(window_steps));
  positions_ = {at};
  seen_at_ = record && record->window ? record->window->reach : 0;
  last_loss_.reset();
  to_rewind_.reset();
  has_failed_ = false;
  if (at.step > 0) rule_.set_first_losses(first_losses(context_));
  replay(recent_losses(context_, state, at.step, options_.log_every),
         record ? std::optional(record->spike) : std::nullopt);
}

void SpikeWatch::replay(const std::map<std::int64_t, double>& losses, std::optional<Spike> newest) {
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

void SpikeWatch::note_position(const Progress& at) {
  if (positions_.size() == most_positions) positions_.pop_front();
  positions_.push_back(at);
  if (options_.rewind && !last_loss_ && positions_.size() == steps_without_loss)
    context_.log.warn(
        "the option rewind is on, but after_step() gets no loss, so no divergence can be seen; pass it the "
        "loss");
}

void SpikeWatch::observe(std::int64_t step, double loss) {
  last_loss_ = loss;
  if (to_rewind_) return;  // The verdict stands, although the rewind may be a few steps away.
  const auto news = rule_.observe(step, loss);
  if (news && news->is_first) seen_at_ = step;
  if (news) report(*news);
  // An open spike is asked too, because its verdict may be from before a restart.
  if (const auto open = rule_.open_spike(); options_.rewind && open && open->has_diverged) to_rewind_ = open;
}

bool SpikeWatch::needs_losses(std::int64_t step) const {
  return options_.rewind && (step % most_unread_steps == 0 || rule_.open_spike());
}

void SpikeWatch::order_rewind() {
  const Report report = report_of({SpikeNews::Kind::diverged, to_rewind_.value_or(Spike{})});
  std::string last_good;
  try {
    publisher_.with_writer([&](StoreWriter& writer) {
      writer.check_not_superseded();
      report.record(writer.catalog());
      last_good = last_good_before(writer.catalog(), report.news.spike).id;
      check_due_rewind(writer.catalog());
    });
  } catch (const Error& error) {
    // `ckpt run` gives up at this event. After any other error, a restart may still make the rewind.
    has_failed_ = error.code() == ErrorCode::invalid_state;
    if (has_failed_) note_event(context_, rewind_failed_event, last_good, error.what());
    throw;
  }
}

void SpikeWatch::finish() {
  std::optional<Spike> open = rule_.open_spike();
  const std::optional<double> loss = std::exchange(last_loss_, std::nullopt);
  if (!open || !loss || (std::isfinite(*loss) && !to_rewind_)) return;
  if (!std::exchange(open->has_diverged, true)) report({SpikeNews::Kind::diverged, *open});
  if (!options_.rewind || has_failed_) return;
  context_.log.warn("the trainer ends with a diverged loss; its next start rewinds the run");
  note_event(context_, restart_event, "", describe_spike(*open));
}

SpikeWatch::Report SpikeWatch::report_of(const SpikeNews& news) const {
  return {news,
          plan_window(news.spike.step, seen_at_, windows_),
          {positions_.begin(), positions_.end()},
          options_.rewind};
}

// The checkpoint that is being written may be the last good one, so the record waits for its commit.
void SpikeWatch::report(const SpikeNews& news) {
  publisher_.when_idle(
      [report = report_of(news)](StoreWriter& writer) { report.record_and_log(writer.catalog()); });
}

}  // namespace ckpt::internal
