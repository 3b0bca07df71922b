#include "manager/run.hpp"

#include <unistd.h>

#include <algorithm>
#include <cstring>
#include <thread>

#include "formats/fail.hpp"
#include "manager/options.hpp"
#include "ranks/launcher.hpp"

namespace ckpt::internal {

double steady_seconds() {
  return std::chrono::duration<double>(std::chrono::steady_clock::now().time_since_epoch()).count();
}

void sleep_seconds(double seconds) { std::this_thread::sleep_for(std::chrono::duration<double>(seconds)); }

Run::Run(Context context, Options options, Machine machine)
    : options_(validated(std::move(options))),
      context_(std::move(context)),
      machine_(std::move(machine)),
      pid_(getpid()),
      seat_(seat_for(options_)),
      tracked_{.runtime = options_.runtime},
      schedule_(options_),
      signals_(options_.health.signals),
      memory_(options_.health, context_.log, machine_.root),
      saver_(context_, options_, leads()),
      journal_(context_, options_, machine_.root, [this](const Spike& spike) { hold_before(spike); }),
      micro_batch_size_(options_.micro_batch_size),
      sizes_key_(fmt::format("micro_batch_size {}, world_size {}", micro_batch_size_, seat_.ranks)) {
  schedule_.restart({}, machine_.seconds());
  if (options_.health.enabled)
    monitor_.emplace(context_, options_.health, [this] { return saver_.check_store(); });
}

// The save under way asks the monitor, which goes first.
Run::~Run() {
  saver_.drain();
  try {
    journal_.flush_and_wait();
  } catch (const std::exception& error) {
    context_.log.write(LogLevel::info, error.what());  // as from a device that has failed
  }
}

bool Run::is_in_forked_child() const { return getpid() != pid_; }

void Run::track(std::string name, std::shared_ptr<Stateful> state, Scope scope) {
  if (restored_)
    fail(ErrorCode::invalid_state, "'{}' is tracked after resume(), which would leave it unrestored", name);
  tracked_.add(std::move(name), std::move(state), scope);
  devices_known_ = false;
}

void Run::watch_devices() {
  auto gpus = memory_.watch(tracked_.devices);
  if (gpus) journal_.watch(memory_.gpu_probe(), *gpus);
  if (gpus && monitor_) monitor_->watch(memory_.gpu_probe(), std::move(*gpus));
}

void Run::find_devices() {
  if (devices_known_) return;
  tracked_.find_devices();
  watch_devices();
  devices_known_ = true;
}

void Run::check_may_save(const Progress& at) {
  if (phase_ == Phase::restore_failed)
    fail(ErrorCode::invalid_state,
         "resume() or tuning failed, so the state may be half restored and is not saved");
  if (phase_ == Phase::not_resumed) {
    join();
    const bool has_history = leader_chooses("history", 0, [this] {
      return saver_.with_writer([](StoreWriter& writer) { return writer.catalog().has_checkpoints(); });
    });
    if (has_history) {
      fail(ErrorCode::invalid_state,
           "{} has checkpoints; call resume() before saving, or use a new directory",
           context_.directory.native());
    }
    phase_ = Phase::training;
  }
  if (std::min({at.step, at.epoch, at.batch_index, at.samples, at.epoch_samples}) < 0) {
    fail(ErrorCode::invalid_argument, "the progress at step {} has a negative count", at.step);
  }
  if (at.step < latest_step_) {
    fail(ErrorCode::invalid_state,
         "step {} is below the latest checkpoint, at step {}; go on from what resume() returns, or roll back "
         "first",
         at.step, latest_step_);
  }
  if (open_step_ && at.step <= *open_step_) {
    fail(ErrorCode::invalid_state,
         "the step after {} was begun and not finished, and half a step is never saved; call at.advance() "
         "after the optimizer's step",
         *open_step_);
  }
}

void Run::move_to(const Progress& at) {
  check_updates_announced(at);
  check_may_save(at);
  if (!at_ || at_->step != at.step) {
    info_ = {};
    drop_unsaved_metrics();
  }
  const Progress before = at_.value_or(Progress{});
  const bool is_next_step = at.step == before.step + 1 && at.samples > before.samples;
  if (micro_batch_size_ == 0 && !open_step_ && is_next_step) {
    batch_size_ = (at.samples - before.samples) / std::max<std::int64_t>(at.world_size, 1);
    note_size_in_use();
  }
  at_ = at;
  at_->world_size = seat_.ranks;
  at_->rank = 0;
  open_step_.reset();
}

// An alarm whose snapshot failed comes back, after twice as many steps each time.
std::optional<MemoryAlarm> Run::check_memory(const Progress& at, double seconds) {
  if (!monitor_) return std::nullopt;
  auto alarm =
      memory_.check({at.step, seconds, schedule_.steps_until_safe(at, seconds, saver_.save_seconds())},
                    micro_batch_size_ != options_.micro_batch_size);
  if (alarm) {
    unsaved_alarm_ = {alarm->reason, at.step, at.step + 1};
  } else if (unsaved_alarm_ && at.step >= unsaved_alarm_->retry_at) {
    unsaved_alarm_->retry_at = 2 * at.step - unsaved_alarm_->raised_at;
    alarm = {unsaved_alarm_->reason};
  }
  return alarm;
}

Wish Run::own_wish(const Progress& at, double seconds, bool is_due) {
  Wish wish;
  if (leads() && !is_due) wish.save = schedule_.due_by_clock(seconds);
  if (leads() && saver_.major_every() != major_every()) wish.major_every = saver_.major_every();
  if (const auto alarm = check_memory(at, seconds)) {
    wish.alarm = alarm->reason;
    wish.shrink = alarm->shrink;
  }
  if (const auto signal = signals_.take())
    stop_reason_ = fmt::format("stopped by signal {} ({})", *signal, strsignal(*signal));
  wish.stop = stop_reason_;
  return wish;
}

Advice Run::after_step(const Progress& at, const StepInfo& info) {
  move_to(at);
  info_ = info;
  find_devices();
  if (leads()) journal_.add(at.step, info);
  const double now = machine_.seconds();
  std::string due = schedule_.due_after_step(at, now, major_every());
  Wish wish = own_wish(at, now, !due.empty());
  if (vote_) wish = vote_->settle(at.step, wish);
  if (wish.major_every) agreed_major_every_ = *wish.major_every;
  if (due.empty()) due = wish.save;
  if (!due.empty()) schedule_.note_epoch_saved(at);
  gave_up_ = false;

  const bool is_alarm = !wish.alarm.empty();
  Advice advice{.stop = !wish.stop.empty(), .saved = is_alarm || !wish.stop.empty() || !due.empty()};
  if (is_alarm || advice.stop) {
    // The snapshot holds the size that the next step will use, so that a resumed run does the same.
    if (wish.shrink) shrink_micro_batch(wish.alarm);
    const std::string& cause = is_alarm ? wish.alarm : wish.stop;
    if (leads()) context_.log.warn("{}; saving step {}", cause, at.step);
    note(advice.stop ? "preempted" : "alarm", cause);
    take_urgent_snapshot(due.empty() ? describe_step(Kind::emergency, cause)
                                     : describe_step(Kind::minor, due + "; " + cause));
    if (advice.stop) stop_reason_.clear();
    unsaved_alarm_.reset();
    if (is_alarm) memory_.relieve();
  } else if (!due.empty()) {
    take_snapshot(describe_step(Kind::minor, due), options_.overlap ? Until::buffers_copied : Until::copied);
  }
  preempted_ = advice.stop;
  if (monitor_ && !advice.stop && monitor_->pause_seconds() > 0) machine_.sleep(monitor_->pause_seconds());
  advice.micro_batch_size = micro_batch_size_;
  return advice;
}

// The other ranks wait here for rank 0, which may have been validating, and have metrics to be saved.
void Run::start_epoch(const Progress& at) {
  move_to(at);
  starts_epochs_ = true;
  const std::string due = schedule_.due_for_epoch(at);
  if (!leader_chooses("epoch", at.step, [&] { return !due.empty() || held_; })) return;
  if (!due.empty()) schedule_.note_epoch_saved(at);
  take_snapshot(describe_step(Kind::minor, due.empty() ? "metrics recorded" : due));
}

void Run::save(const Progress& at, const SaveOptions& options) {
  move_to(at);
  complete(info_);
  if (options.loss) info_.loss = options.loss;
  for (const auto& [name, value] : options.metrics) info_.metrics[name] = value;
  take_snapshot(describe_step(options.major ? Kind::major : Kind::minor, "manual"));
}

void Run::close(const std::optional<Progress>& at) {
  if (at) check_updates_announced(*at);
  const auto failure = wait_for_failure();
  const bool mid_step = open_step_ && (!at || at->step <= *open_step_);
  if (mid_step) {
    context_.log.warn("the step after {} was begun and not finished, so closing saves nothing", *open_step_);
  } else if (phase_ != Phase::restore_failed) {
    if (at) move_to(*at);
    const auto is_unsaved = [&] {
      return failure || held_ || at_ != saved_.value_or(Progress{.world_size = seat_.ranks}) ||
             !schedule_.due_for_epoch(*at_).empty();
    };
    if (at_ && leader_chooses("close", at_->step, is_unsaved)) {
      write_snapshot(describe_step(Kind::minor, "closing"), Until::durable);
      schedule_.note_epoch_saved(*at_);
    }
  }
  if (failure) std::rethrow_exception(failure);
  const bool finished = !preempted_ && !mid_step && !gave_up_;
  if (finished && leads()) saver_.with_writer([](StoreWriter& writer) { writer.mark_finished(); });
  if (leads()) journal_.note_end(finished ? "finished" : "stopped");
}

}  // namespace ckpt::internal
