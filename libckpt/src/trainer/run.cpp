#include "trainer/run.hpp"

#include <unistd.h>

#include <algorithm>

#include "formats/fail.hpp"
#include "ranks/launcher.hpp"
#include "save/options.hpp"
#include "store/rewind.hpp"
#include "trainer/join.hpp"
#include "tuner/tuner.hpp"

namespace ckpt::internal {

namespace {

using Until = Checkpointer::Until;

// A destructor waits this long for ranks that may yet come to record(). It can't wait for the whole timeout,
// because after a crash on rank 0 they are in a collective, and the job ends only when rank 0 does.
constexpr double last_answer_seconds = 60;

}  // namespace

Run::Run(Context context, Options options, Machine machine)
    : options_(validated(std::move(options))),
      context_(std::move(context)),
      machine_(std::move(machine)),
      pid_(getpid()),
      faults_(context_.log),
      tracked_(options_.runtime),
      guard_(context_, options_.health, tracked_, faults_, machine_.root),
      team_(partition_for(context_, options_), options_.rank_timeout_seconds),
      position_(context_.directory, team_.size(), faults_),
      schedule_(options_),
      updates_(context_.log),
      batch_sizer_(context_, team_, options_.micro_batch_size),
      orders_(context_),
      saver_(context_, options_, team_),
      first_save_(options_, team_, tracked_, guard_, saver_),
      recorder_(context_, team_, position_, saver_),
      spikes_(context_, options_, saver_.publisher()),
      rewinds_(context_, team_, tracked_),
      journal_(context_, options_, machine_.root, faults_, std::bind_front(&SpikeWatch::observe, &spikes_)),
      checkpointer_{context_, team_,  machine_.seconds, faults_,   tracked_, position_, schedule_,
                    updates_, guard_, batch_sizer_,     recorder_, journal_, saver_},
      micro_batches_{context_, team_,        life_cycle_, tracked_,     position_,
                     guard_,   batch_sizer_, saver_,      checkpointer_},
      heartbeat_(context_, team_.rank(), machine_.heartbeat_seconds,
                 {[this] { return saver_.publisher().is_saving(); },
                  [this](const std::string& token) {
                    if (team_.is_leader()) orders_.look(token);
                  }}) {
  schedule_.restart({}, machine_.seconds());
  guard_.start_monitor([this] { return saver_.publisher().check_store(); });
}

// The save under way calls the monitor, and the monitor calls the Saver, so they end in that order.
Run::~Run() {
  try {
    recorder_.wait_for_answer(std::min(last_answer_seconds, team_.timeout_seconds()));
  } catch (const std::exception& error) {
    context_.log.write(LogLevel::warning, error.what());
  }
  saver_.drain();
  try {
    journal_.flush_and_wait();
    if (!life_cycle_.is_preempted()) spikes_.finish();
    // The event keeps `ckpt run` from taking the signal's exit status for a crash.
    if (const std::string cause = guard_.unanswered_signal(); !cause.empty()) {
      context_.log.warn("{}, which came after the last step", cause);
      note_event(context_, preempted_event, "", cause);
      note_stop(true);
    }
    wait_for_mirror(Mirroring::Wait::end);
  } catch (const std::exception& error) {
    context_.log.write(LogLevel::info, error.what());
  }
  guard_.stop_monitor();
}

bool Run::is_in_forked_child() const { return getpid() != pid_; }

void Run::track(std::string name, std::shared_ptr<Stateful> state, Scope scope) {
  tracked_.add(std::move(name), std::move(state), scope);
  guard_.expect_new_devices();
}

// The constructor can't do this, because the way to the other ranks may come with the tracked state.
void Run::join() {
  if (vote_) return;
  Joined joined = join_ranks(context_, options_, tracked_, team_, saver_);
  batch_sizer_.start(std::move(joined.batch_sizes));
  guard_.memory().set_ranks_on_host(joined.ranks_on_host);
  vote_.emplace(team_);
  recorder_.start();
}

Value Run::stored_config() {
  const auto waiting = heartbeat_.waiting();
  checkpointer_.wait();
  return read_stored_config(context_, team_, saver_);
}

Progress Run::resume(const ResumeOptions& options) {
  resume_options_ = options;
  return restore(options, Resumer::Why::start);
}

// Only the leader reads the store. The resume has applied the trainer's retention options, so `major_every`
// may have changed.
Windows Run::share_settings() {
  const Value message = team_.decide(team_.next_round("policy", 0, "to resume"), [this] {
    return saver_.publisher().with_writer([](StoreWriter& writer) {
      Json line = Json::object();
      put_windows(line, live_windows(writer.catalog()));
      return List{writer.policy().major_every.value_or(0), writer.policy().keep_best > 0, dump(line, -1)};
    });
  });
  const List& settings = message.as<List>();
  saver_.set_agreed_major_every(settings.at(0).as<std::int64_t>());
  keeps_best_ = settings.at(1).as<bool>();
  return windows_in(Json::parse(settings.at(2).as<std::string>()));
}

Progress Run::restore(const ResumeOptions& options, Resumer::Why why) {
  const auto waiting = heartbeat_.waiting();
  heartbeat_.note_resume(position_.at().value_or(Progress{}).step);
  recorder_.note_joint_call();
  checkpointer_.wait();
  journal_.flush_and_wait();
  join();
  team_.restart_rounds();
  Resumer resumer(context_, options_, team_, tracked_, saver_);
  const LifeCycle::State before = life_cycle_.begin_restore();
  std::optional<Metadata> found;
  Windows windows;
  try {
    found = resumer.run(options, position_.has_trained(), why);
    windows = share_settings();
  } catch (...) {
    // If nothing was changed, the trainer may track more and try again, or go on as it was.
    if (!resumer.has_changed_state()) life_cycle_.cancel_restore(before);
    life_cycle_.note_failure();
    if (saver_.mirroring() && saver_.mirroring()->has_started()) saver_.mirroring()->start_uploads();
    throw;
  }
  life_cycle_.finish_resume(before);
  tracked_.set_restored(resumer.has_changed_state());
  position_.abandon_step();
  if (found) {
    position_.restart(*found);
    recorder_.forget_held();
    batch_sizer_.resume_from(*found);
    if (found->mid_step) {
      LeaderLog(context_, team_)
          .warn(
              "the checkpoint was saved with gradients pending or other weights swapped in, so the run will "
              "not repeat bit for bit");
    }
  } else {
    LeaderLog(context_, team_).event("started", "");
  }

  Progress at = found ? found->at : Progress{};
  at.world_size = team_.size();
  at.rank = team_.rank();
  schedule_.restart(at, machine_.seconds());
  if (team_.is_leader()) spikes_.restart(at, windows);
  rewinds_.restart(std::move(windows));
  heartbeat_.note_resume(at.step);
  if (saver_.mirroring()) saver_.mirroring()->start_uploads();
  journal_.restart_clocks();
  schedule_.budget().restart(machine_.seconds(), 0);
  vote_->restart(at.step);
  guard_.note_resume(at.step);
  tracked_.find_devices();
  guard_.watch_devices();
  guard_.expect_new_devices();  // The trainer may still move the model to a GPU.
  first_save_.note_resume(schedule_.steps_until_safe(at, machine_.seconds(), 0));
  return skip_window(at, std::nullopt).value_or(at);
}

void Run::check_may_save() {
  if (life_cycle_.is_restoring())
    fail(ErrorCode::invalid_state,
         "resume() or tuning failed, so the state may be half restored and is not saved; call resume() "
         "again, or restart the trainer");
  if (life_cycle_.has_started()) return;
  join();
  const bool has_history = team_.decide_at_step("history", 0, [this] {
    return saver_.publisher().with_writer([mirroring = saver_.mirroring()](StoreWriter& writer) {
      return writer.catalog().has_history() || (mirroring && !mirroring->connect_new_run(writer));
    });
  });
  if (has_history) {
    fail(ErrorCode::invalid_state,
         "{}{} has checkpoints; call resume() before saving, or use a new directory",
         context_.directory.native(), saver_.mirroring() ? " or its mirror" : "");
  }
  if (saver_.mirroring()) saver_.mirroring()->start_uploads();
  life_cycle_.start();
}

void Run::move_to(const Progress& at) {
  checkpointer_.check_copy_has_ended(at);
  check_may_save();
  rewinds_.check_is_followed(at);
  position_.check(at);
  if (position_.at() && position_.is_other_step(at)) recorder_.leave_step(position_.at()->step);
  if (const auto samples = position_.batch_size_until(at); samples && batch_sizer_.requested() == 0)
    batch_sizer_.note_batch_size(*samples);
  position_.move_to(at);
}

// Only the leader's clock and policy count, because the ranks' clocks differ and only the leader reads the
// policy.
Proposal Run::agree_on_step(const Progress& at, double seconds, bool is_due) {
  const Moment now{at.step, seconds, schedule_.steps_until_safe(at, seconds, saver_.save_seconds())};
  Proposal proposal = guard_.check(now, batch_sizer_.may_grow());
  if (team_.is_leader()) {
    if (!is_due) proposal.save = schedule_.due_as_repeat();
    if (!is_due && proposal.save.empty()) proposal.save = schedule_.due_by_clock(seconds);
    if (const std::int64_t stored = saver_.publisher().major_every(); stored != saver_.major_every())
      proposal.major_every = stored;
    proposal.rewind = spikes_.is_rewind_due();
    orders_.propose(proposal);
  }
  // A vote on a save is part of what that save costs.
  const auto timer = journal_.time_saving(!proposal.save.empty());
  return vote_->settle(at.step, proposal, batch_sizer_.may_grow() && guard_.agrees_to_grow(now));
}

// This comes before the save, so that the checkpoint holds the size that the next step will use.
void Run::resize_micro_batch(const Proposal& granted) {
  if (!granted.shrink && !granted.grow) return;
  granted.shrink ? batch_sizer_.halve(granted.alarm) : batch_sizer_.grow();
  guard_.memory().note_new_size(!granted.shrink);
}

void Run::note_stop(bool is_asked_to_stop) {
  if (team_.is_leader())
    saver_.publisher().when_idle([=](StoreWriter& writer) { writer.note_stop(is_asked_to_stop); });
}

void Run::note_advice(bool stop) {
  if (stop != life_cycle_.is_preempted()) note_stop(stop);
  life_cycle_.note_advice(stop);
}

// A save that `ckpt save` has asked for is answered once it is durable. If the hosts share no disk, that is
// in the mirror.
void Run::save_step(const Proposal& granted, const std::string& due) {
  std::vector<SaveOrder> orders = orders_.take(granted);
  const bool stop = !granted.stop.empty();
  try {
    checkpointer_.save_as_granted(
        granted, due, options_.overlap && !granted.is_ordered ? Until::buffers_copied : Until::copied);
    note_advice(stop);
    if (stop) wait_for_mirror(Mirroring::Wait::stop);
    if (granted.is_ordered && saver_.mirroring() && saver_.mirroring()->has_separate_disks()) wait();
  } catch (const std::exception& error) {
    orders_.answer(orders, {.error = error.what()});
    throw;
  }
  orders_.answer_after_save(std::move(orders), position_.at()->step, saver_.publisher());
}

Run::StepEnd Run::end_step(const Progress& at, const StepInfo& info) {
  const StateChanges changes = std::exchange(changes_, {});
  const std::optional<Progress> before = position_.at();
  recorder_.note_joint_call();
  move_to(at);
  position_.set_info(info);
  updates_.end_step();
  // A record() before this call has saved weights that were only swapped in.
  if (changes.has_other_weights && position_.latest_step() == at.step) schedule_.repeat_save(recorded_reason);
  guard_.find_devices();
  if (team_.is_leader()) {
    spikes_.note_position(*position_.at());
    journal_.add(at.step, info, guard_.gpus());
    if (spikes_.needs_losses(at.step)) journal_.read_losses();
  }

  const double now = machine_.seconds();
  schedule_.budget().note_step(now, journal_.saving_seconds(), saver_.publisher().is_saving(),
                               saver_.save_seconds());
  std::string due = schedule_.due_after_step(at, now, saver_.major_every());
  const Proposal granted = agree_on_step(at, now, !due.empty());
  if (granted.major_every) saver_.set_agreed_major_every(*granted.major_every);
  resize_micro_batch(granted);
  if (due.empty()) due = granted.save;
  // Another size rounds differently, so a resume from before the change would not repeat the run.
  if (due.empty() && granted.grow) due = "micro-batch raised";
  const bool stop = !granted.stop.empty();
  const bool rewinds = granted.rewind && !stop;
  if (rewinds) due.clear();  // These weights are about to be abandoned.
  if (granted.is_ordered) due = ordered_reason;
  if (!due.empty()) schedule_.note_epoch_saved(at);
  life_cycle_.note_step();

  const bool saves = stop || !granted.alarm.empty() || !due.empty();
  heartbeat_.note_step(at.step, saves);
  saves ? save_step(granted, due) : note_advice(false);
  first_save_.note_step(schedule_.steps_until_safe(at, now, 0));
  if (const double pause = guard_.pause_seconds(); pause > 0 && !stop) machine_.sleep(pause);
  Advice advice{.stop = stop, .saved = saves, .micro_batch_size = batch_sizer_.size()};
  if (!stop && !rewinds) advice.at = skip_window(at, before);
  return {advice, rewinds};
}

std::optional<Progress> Run::skip_window(const Progress& at, const std::optional<Progress>& before) {
  const std::optional<Progress> next = rewinds_.skip(at, before);
  if (next) position_.skip_to(*next);
  return next;
}

Advice Run::after_step(const Progress& at, const StepInfo& info) {
  auto [advice, rewinds] = end_step(at, info);
  if (!rewinds) return advice;
  order_rewind();
  advice.at = rewind(Resumer::Why::rewind);
  advice.micro_batch_size = batch_sizer_.size();
  return advice;
}

void Run::order_rewind() {
  life_cycle_.note_failure();  // The run has not finished unless the rewind is made.
  checkpointer_.wait();
  team_.decide(team_.next_round("rewind", 0, "to rewind"), [this] {
    spikes_.order_rewind();
    return Value();
  });
  wait_for_mirror(Mirroring::Wait::durable);  // With separate disks, the target may not be committed yet.
}

// The parts that the trainer's own resume left out have diverged with the rest, so they are restored too.
Progress Run::rewind(Resumer::Why why) {
  ResumeOptions options{.allow_missing = resume_options_.allow_missing,
                        .keep_new_options = resume_options_.keep_new_options};
  options.allow_missing.insert(options.allow_missing.end(), resume_options_.skip.begin(),
                               resume_options_.skip.end());
  const std::int64_t from_step = position_.at()->step;
  const Progress at = restore(options, why);
  if (why == Resumer::Why::rewind) rewinds_.note_rewind(from_step, at.step);
  return at;
}

void Run::before_update() {
  updates_.note_before_update();
  checkpointer_.before_update();
}

void Run::end_hooked_step(bool may_skip) {
  updates_.rely_on_hook(may_skip);
  if (!updates_.is_announced() && !checkpointer_.finish_copy_unannounced())
    updates_.note_unannounced_update();
}

// The other ranks wait here for rank 0, which may have validated alone and hold metrics that need a
// checkpoint. In the middle of a step, the save stays due for the next after_step().
void Run::start_epoch(const Progress& at) {
  const StateChanges changes = std::exchange(changes_, {});
  recorder_.note_joint_call();
  move_to(at);
  recorder_.wait_for_answer(team_.timeout_seconds());
  recorder_.note_epoch_start();
  const std::string due = schedule_.due_for_epoch(at);
  const auto is_due = [&] { return !changes.is_mid_step && (!due.empty() || recorder_.holds_metrics()); };
  if (!team_.decide_at_step("epoch", at.step, is_due)) return;
  if (!due.empty()) schedule_.note_epoch_saved(at);
  checkpointer_.save(checkpointer_.describe(Kind::minor, due.empty() ? recorded_reason : due));
}

void Run::save(const Progress& at, const SaveOptions& options) {
  const StateChanges changes = std::exchange(changes_, {});
  recorder_.note_joint_call();
  move_to(at);
  position_.add_info(options);
  Metadata metadata = checkpointer_.describe(options.major ? Kind::major : Kind::minor, "manual");
  metadata.mid_step = changes.is_mid_step;
  const bool needs_repeat = changes.is_mid_step && (options.major || !checkpointer_.has_resume_point());
  const Kind kind = metadata.kind;
  checkpointer_.save(std::move(metadata));
  if (needs_repeat) schedule_.repeat_save("manual", kind);
}

void Run::record(const Progress& at, const Metrics& metrics) {
  const StateChanges changes = std::exchange(changes_, {});
  checkpointer_.check_copy_has_ended(at);
  journal_.flush();  // Attaching metrics prunes, and a spike must be on record before that.
  checkpointer_.finish_copy();
  std::exception_ptr failure;
  const Recorder::Hooks hooks{[&] { failure = checkpointer_.wait_for_failure(); },
                              [&] { return checkpointer_.has_shards(); }};
  if (position_.at() && at.step < position_.at()->step) {
    recorder_.record_on_past_step(at.step, metrics, hooks);
  } else {
    move_to(at);
    const Recorder::Save save = recorder_.record(metrics, changes, hooks);
    checkpointer_.save_for_metrics(save, metrics, changes, failure ? Until::durable : Until::copied);
  }
  if (failure) std::rethrow_exception(failure);
}

double Run::run_micro_batches(const Progress& at, std::int64_t batch_size,
                              const std::function<double(const MicroBatch&)>& pass) {
  if (batch_size < 1)
    fail(ErrorCode::invalid_argument, "the batch size is {}; it must be 1 or more", batch_size);
  join();
  rewinds_.check_is_followed(at);
  return micro_batches_.run(at, batch_size, pass, [&] { move_to(at); });
}

std::int64_t Run::tune_batch_size(const std::function<void(std::int64_t)>& step, const TuneOptions& options) {
  validate(options);
  if (life_cycle_.is_restoring() || position_.open_step())
    fail(ErrorCode::invalid_state,
         "tuning needs a whole state: call it between steps, and not after a failed resume");
  recorder_.note_joint_call();
  checkpointer_.wait();
  join();
  const std::string key =
      fmt::format("sizes {} to {}, world_size {}", options.min_size, options.max_size, team_.size());
  const BatchSizes& stored = batch_sizer_.stored();
  if (options.again || stored.tuning != key || stored.tuned == 0) {
    guard_.find_devices();
    Tuner tuner(context_, options_, {step, options, tracked_, guard_.memory(), machine_.seconds, team_}, key);
    const ScopeExit end_trials([&, before = life_cycle_.begin_restore()] {
      if (tuner.is_state_intact()) life_cycle_.cancel_restore(before);
    });
    batch_sizer_.store_tuned_size(key, tuner.run(stored));
  }
  batch_sizer_.use_tuned_size();
  return batch_sizer_.requested();
}

void Run::wait_for_mirror(Mirroring::Wait why) {
  const auto waiting = heartbeat_.waiting();
  if (saver_.mirroring()) saver_.mirroring()->wait(why);
}

void Run::wait() {
  checkpointer_.wait();
  wait_for_mirror(Mirroring::Wait::durable);
}

void Run::close(const std::optional<Progress>& at) {
  recorder_.note_joint_call();
  try {
    save_and_finish(at);
  } catch (const std::exception& error) {
    // The signal may end the process in the destructor, before anyone has caught this error.
    if (!guard_.unanswered_signal().empty()) context_.log.write(LogLevel::error, error.what());
    throw;
  }
}

void Run::save_and_finish(const std::optional<Progress>& at) {
  const StateChanges changes = std::exchange(changes_, {});
  if (at) checkpointer_.check_copy_has_ended(*at);
  const auto failure = checkpointer_.wait_for_failure();
  const bool is_mid_step = position_.open_step() && !(at && position_.is_past_open_step(*at));
  if (is_mid_step) {
    context_.log.warn("the step after {} was begun and not finished, so closing saves nothing",
                      *position_.open_step());
  } else if (!life_cycle_.is_restoring()) {
    if (at) move_to(*at);
    const std::optional<Progress>& last = position_.at();
    const auto is_unsaved = [&] {
      return failure || recorder_.holds_metrics() || position_.has_moved_since_save() ||
             !schedule_.due_for_epoch(*last).empty() || !schedule_.due_as_repeat().empty();
    };
    if (last && team_.decide_at_step("close", last->step, is_unsaved)) {
      Metadata metadata = checkpointer_.describe(Kind::minor, "closing");
      // No step boundary follows. If a resume passed over the only checkpoint of this step, steps would be
      // lost.
      metadata.mid_step = changes.is_mid_step && checkpointer_.has_resume_point();
      checkpointer_.write(std::move(metadata), Until::durable);
      schedule_.note_epoch_saved(*last);
    }
  }
  if (failure) std::rethrow_exception(failure);
  // With separate disks the run has not finished until its last save is committed.
  if (saver_.mirroring() && saver_.mirroring()->has_separate_disks())
    wait_for_mirror(Mirroring::Wait::commit);
  if (!team_.is_leader()) return;
  journal_.flush_and_wait();
  if (!life_cycle_.is_preempted()) spikes_.finish();
  const bool is_finished = life_cycle_.may_finish() && !is_mid_step;
  if (is_finished) saver_.publisher().with_writer([](StoreWriter& writer) { writer.mark_finished(); });
  journal_.note_end(is_finished ? "finished" : "stopped");
  wait_for_mirror(Mirroring::Wait::close);
}

}  // namespace ckpt::internal
