#include "save/saver.hpp"

#include <bit>
#include <chrono>
#include <utility>

#include "base/parallel.hpp"
#include "events/events.hpp"
#include "formats/fail.hpp"
#include "formats/text/units.hpp"
#include "pipeline/missing_values.hpp"
#include "pipeline/per_rank_state.hpp"
#include "ranks/launcher.hpp"
#include "save/rules.hpp"

namespace ckpt::internal {
namespace {

constexpr std::chrono::seconds longest_wait_for_log{2};  // A checkpoint matters more than its losses.

[[noreturn]] void fail_unsaved(ErrorCode code, const SaveRequest& request, std::string_view cause) {
  fail(code, "step {} was not saved: {}; earlier checkpoints are untouched", request.metadata.at.step, cause);
}

// Any rank posts at awaited_key() when its trainer waits for an overlapped save. The leader posts at
// checked_key() when its own copy has been checked, because its timeout for the other ranks runs from then.
std::string awaited_key(const Round& round) { return round.phase("awaited").key; }
std::string checked_key(const Round& round) { return round.phase("checked").key; }

// Returns a function that says whether the other ranks can wait no longer for this rank's before_update().
std::function<bool()> overdue_test(const Team& team, const Round& round) {
  return [&team, &round, deadline = std::optional<double>()]() mutable {
    if (!deadline && team.messages().peek(checked_key(round)))
      deadline = steady_seconds() + round.timeout_seconds / 2;
    return (deadline && steady_seconds() >= *deadline) || team.messages().peek(awaited_key(round));
  };
}

}  // namespace

Saver::Saver(const Context& context, const Options& options, Team& team, WriterKind kind)
    : context_(context),
      options_(options),
      team_(team),
      mirroring_(Mirroring::open(context, options, team, kind)),
      publisher_(context, options, team.is_leader(), kind, mirroring_.get()),
      snapshot_writer_(worker_count(options.threads)),
      sharing_(mirroring_ != nullptr) {}

// Uploads end before the store is released, so that the next trainer has the directory to itself.
Saver::~Saver() {
  if (under_way_.valid()) under_way_.wait();
  mirroring_.reset();
}

// This goes by the request and not by this rank's gate, because a rank that is short of memory has none.
bool Saver::needs_other_trainers() const {
  return is_at_saved_step_ && under_way_.valid() && job_->request.watch && job_->round &&
         under_way_.wait_for(std::chrono::seconds(0)) != std::future_status::ready;
}

// The other trainers may not get to before_update() while this one waits, so their writing threads are asked
// to make the check.
void Saver::ask_for_checks(const Job& job) noexcept {
  try {
    if (options_.overlap && job.round && !job.request.offer)
      team_.messages().post(awaited_key(*job.round), true);
  } catch (...) {
    // Ignored: the save itself reports that the ranks' store is gone.
  }
}

void Saver::drain() noexcept {
  finish_copy();
  if (needs_other_trainers()) ask_for_checks(*job_);
  if (under_way_.valid()) under_way_.wait();
}

void Saver::wait() {
  drain();
  job_.reset();
  if (under_way_.valid()) under_way_.get();
}

void Saver::after_save(std::function<void(StoreWriter& writer, bool is_committed)> action) {
  publisher_.when_idle(
      [job = job_, action = std::move(action)](StoreWriter& writer) { action(writer, job->is_committed); });
}

void Saver::stage(Job& job) {
  const SaveRequest& request = job.request;
  Snapshot& snapshot = *job.snapshot;
  if (request.durable || !options_.async) return;
  const bool fits = options_.max_staging_bytes.value_or(snapshot.bytes) >= snapshot.bytes &&
                    snapshot_writer_.staging.missing_bytes(snapshot.chunks) <= request.spare_bytes &&
                    !request.low_memory;
  ChangeWatch watch = request.watch && fits ? request.watch() : ChangeWatch{};
  std::unique_ptr<LateCopy> copy;
  try {
    if (fits && watch.find_changed) {
      copy = snapshot_writer_.stage_late(snapshot);
    } else if (fits) {
      snapshot_writer_.stage(snapshot);
    } else if (!request.low_memory && !request.offer) {
      stage_part(job);
    }
  } catch (const std::bad_alloc&) {
    // The save is streamed instead, which needs no staging memory.
    for (Slice& chunk : snapshot.chunks) chunk.packed = nullptr;
  }
  if (copy) job.gate = std::make_unique<CommitGate>(std::move(copy), std::move(watch));
  if (snapshot.staged || job.trainer) return;
  release_staging();
  context_.log.info("there is no room to stage {}; training waits while it is written",
                    format_size(snapshot.bytes));
}

void Saver::stage_part(Job& job) {
  const std::uint64_t total = job.snapshot->bytes;
  const std::uint64_t staged = snapshot_writer_.stage_part(
      *job.snapshot, options_.max_staging_bytes.value_or(total), job.request.spare_bytes);
  if (staged == 0) return;
  job.trainer = std::make_unique<Handover>();
  context_.log.info("there is room to stage {} of {}; training waits while the rest is written",
                    format_size(staged), format_size(total));
}

void Saver::warn_of_missing(const Map& state) {
  auto missing = missing_values(state);
  std::erase_if(missing, [&](const auto& it) { return !missing_paths_.insert(it.first).second; });
  if (!missing.empty())
    context_.log.warn("checkpoints will lack what can't be stored: {}", describe_missing(missing));
}

Manifest Saver::begin(Metadata metadata) {
  return publisher_.begin(classified(std::move(metadata), major_every(), context_.now()));
}

// The keys are taken here and not on the writing thread, because the trainer may broadcast again before that
// runs.
void Saver::plan_round(Job& job) {
  const std::int64_t step = job.request.metadata.at.step;
  job.round = team_.next_round("save", step, fmt::format("to save step {}", step));
  job.earlier_keys = team_.take_broadcast_keys();
  for (std::string& key : std::exchange(gate_keys_, {})) job.earlier_keys.push_back(std::move(key));
  if (options_.overlap) gate_keys_ = {awaited_key(*job.round), checked_key(*job.round)};
  // The writing thread may check alone only if this trainer is known to call before_update().
  job.may_check_alone = calls_before_update_;
}

void Saver::save(const std::function<Map()>& capture, SaveRequest request) {
  const auto job = std::make_shared<Job>();
  job->request = std::move(request);
  Metadata& metadata = job->request.metadata;
  metadata = classified(std::move(metadata), major_every(), context_.now());
  const std::optional<SaveRequest::Offer>& offer = job->request.offer;
  if (offer) {
    job->round = offer->round;
  } else if (!team_.is_alone() && !metadata.first_rank_only) {
    plan_round(*job);
  }

  has_saved_ = true;
  if (job->request.low_memory) release_staging();
  try {
    job->snapshot =
        std::make_unique<Snapshot>(capture(), options_.config, job->round ? team_.partition() : Partition{});
    warn_of_missing(job->snapshot->state);
    // Replicas are compared at saves 1, 2, 4, 8 and so on. That costs a copy for each tensor, and state that
    // is wrongly taken for replicated shows early. An offer is not counted, since not all ranks may see it.
    if (job->round && !offer && std::has_single_bit(++joint_saves_))
      job->samples = sample_replicas(*job->snapshot);
    stage(*job);
    if (offer && team_.is_leader() && !job->snapshot->staged) write_ahead(*job);
  } catch (...) {
    withdraw(*job);
    throw;
  }
  start_write(job);
}

// Rank 0 can neither keep a copy nor wait for the answer to its offer, so its data goes to the disk now.
void Saver::write_ahead(Job& job) {
  publisher_.check_room(bytes_on_this_disk(job), false);
  Manifest manifest = publisher_.begin(job.request.metadata);
  try {
    write_own_data(job, publisher_.folder_of(manifest) / data_name(0), nullptr);
  } catch (...) {
    publisher_.give_up(manifest);
    throw;
  }
  job.begun = std::move(manifest);
  job.snapshot->release_tensors();
}

// Called while an exception is being handled, so that the other ranks need not wait for this one.
void Saver::withdraw(const Job& job) noexcept {
  if (job.round) withdraw_from_save(team_, *job.round, std::current_exception());
}

void Saver::finish_copy() {
  if (!std::exchange(is_copying_, false)) return;
  job_->gate->check();
  job_->is_copy_finished = true;
}

std::optional<Metadata> Saver::finish_copy_unannounced() {
  if (!std::exchange(is_copying_, false)) return std::nullopt;
  const bool has_passed = job_->gate->check_all_bytes();
  job_->is_copy_finished = true;
  return has_passed && !job_->round ? std::nullopt : std::optional(job_->request.metadata);
}

void Saver::note_later_step() {
  is_at_saved_step_ = false;
  if (!std::exchange(is_copying_, false)) return;
  calls_before_update_ = false;
  if (job_->gate->check("the next step did not call before_update()")) return;
  context_.log.warn(
      "the step after {0} did not call before_update(); the copy of step {0} had been checked by then, "
      "because another rank waited for it",
      job_->request.metadata.at.step);
}

void Saver::start_write(const std::shared_ptr<Job>& job) {
  publisher_.start_save();
  // A snapshot that is not staged points into the live tensors, so the trainer must wait for its write.
  if (!job->snapshot->staged && !job->trainer) {
    ask_for_checks(*job);
    return write(*job);
  }

  const auto write_and_log = [this, job] {
    // The snapshot is freed on this thread too, because with many tensors that takes a while.
    const ScopeExit free_snapshot([&] {
      if (job->trainer) job->snapshot->release_trainer(*job->trainer);
      if (!job->gate || job->is_copy_finished) job->snapshot.reset();
    });
    try {
      write(*job);
    } catch (const std::exception& error) {
      context_.log.write(LogLevel::error, error.what());
      throw;
    }
  };
  job_ = job;
  is_copying_ = job->gate != nullptr;
  is_at_saved_step_ = true;
  try {
    under_way_ = std::async(std::launch::async, [write_and_log, trainers_core = CoreInUse()] {
      trainers_core.move_away();
      write_and_log();
    });
  } catch (const std::exception&) {
    // No thread could be started, so this one writes. An offer is dropped, because it would have to wait.
    finish_copy();
    ask_for_checks(*job);
    const bool is_offer = job->request.offer && team_.is_leader();
    if (is_offer) job->request.offer->wait_until_taken = [] { return false; };
    write_and_log();
    if (is_offer) throw;
  }
  if (job->trainer) job->trainer->serve();
}

bool Saver::wait_until_taken(const Job& job) {
  if (!job.request.offer || !team_.is_leader() || job.request.offer->wait_until_taken()) return true;
  withdraw_from_save(
      team_, *job.round,
      std::make_exception_ptr(Error(ErrorCode::rank_lost, "rank 0 has stopped waiting for it")));
  if (job.begun) publisher_.give_up(*job.begun);
  return false;
}

void Saver::write(Job& job) {
  const ScopeExit end_save([this] { publisher_.end_save(); });
  if (!wait_until_taken(job)) return;
  const double started = steady_seconds();
  if (!job.begun)
    publisher_.check_room(bytes_on_this_disk(job), may_link(job) && job.request.metadata.kind == Kind::minor);
  SavedFolder saved;
  try {
    saved = commit_or_make_room(job);
  } catch (const Error& error) {
    if (team_.is_leader()) note_event(context_, "save failed", "", error.what());
    fail_unsaved(error.code(), job.request, error.what());
  }
  job.is_committed = true;
  save_seconds_ = steady_seconds() - started - job.waited_seconds;
  if (team_.is_leader()) {
    const std::string id = saved.path.filename();
    context_.log.info("saved {} ({}) in {:.2f} s", id, job.request.metadata.reason, save_seconds_.load());
    publisher_.after_commit(id);
  }
  if (mirroring_) mirroring_->note_saved(saved.sequence);
}

std::uint64_t Saver::bytes_on_this_disk(const Job& job) const {
  const bool has_all = !mirroring_ || !mirroring_->has_separate_disks();
  return job.snapshot->bytes *
         (has_all ? static_cast<std::uint64_t>(job.snapshot->partition.world_size) : local_world_size());
}

// This returns only once the gate has let the data pass. A rank reports its file after that, and the leader
// commits only when all have reported, so every rank's gate holds back the commit.
void Saver::write_own_data(Job& job, const Path& file, EarlierSave* earlier) {
  const std::function<bool()> is_overdue =
      job.may_check_alone ? overdue_test(team_, *job.round) : [] { return false; };
  const auto wait_at_gate = [&](auto wait) {
    if (!job.gate) return;
    const double since = steady_seconds();
    std::invoke(wait, *job.gate, is_overdue);
    job.waited_seconds += steady_seconds() - since;
  };
  wait_at_gate(&CommitGate::wait_for_copy);
  job.written = snapshot_writer_.write(*job.snapshot, *context_.fs, file, job.request.low_memory, earlier,
                                       job.trainer.get());
  if (job.request.steps_logged.valid()) job.request.steps_logged.wait_for(longest_wait_for_log);
  wait_at_gate(&CommitGate::wait_for_check);
  if (job.request.watch && job.round && team_.is_leader())
    team_.messages().post(checked_key(*job.round), true);
}

bool Saver::may_link(const Job& job) const {
  return options_.share_unchanged && sharing_.takes_part(job.request.metadata.kind) &&
         !job.request.low_memory && job.snapshot->bytes >= min_shared_bytes;
}

// The size of a save is only an estimate until it is written. If the disk fills up, this prunes and tries
// again. There is no second try with several ranks, which can't agree on one, or once the trainer may have
// changed the part that was not staged. The pruning then helps the next save.
SavedFolder Saver::commit_or_make_room(Job& job) {
  try {
    return commit(job);
  } catch (const Error& error) {
    if (error.code() != ErrorCode::no_space || !publisher_.make_room_for_raw_size() || job.round) throw;
    if (job.trainer && job.snapshot->staged) throw;
  }
  return commit(job);
}

SavedFolder Saver::commit(Job& job) {
  const SaveRequest& request = job.request;
  Snapshot& snapshot = *job.snapshot;
  const bool may_link = this->may_link(job);
  // A checkpoint from an earlier start holds the files of all ranks, so only a save by one rank looks for
  // one.
  if (may_link && !job.round)
    publisher_.with_writer([&](StoreWriter& writer) { sharing_.look_in(writer.catalog()); });

  const auto write_data = [&](const Path& file) -> const Written& {
    if (!job.begun)
      write_own_data(job, file, may_link ? sharing_.earlier_for(context_, request.metadata.kind) : nullptr);
    return job.written;
  };
  SavedFolder saved;
  if (job.round) {
    const JointSave save{team_,      context_,        *job.round,
                         snapshot,   job.samples,     request.metadata,
                         write_data, request.suspect, mirroring_.get()};
    saved = team_.is_leader() ? save.lead({publisher_, differing_parts_, job.earlier_keys, job.begun})
                              : save.follow();
  } else {
    Manifest manifest = publisher_.begin(request.metadata);
    publisher_.commit(manifest, [&](const Path& folder, Manifest& filled) {
      write_index(write_data(folder / data_name(0)), snapshot.trees, *context_.fs, folder, filled);
      filled.lacks_values = !missing_values(snapshot.state).empty();
      if (request.suspect) filled.metadata.suspect = request.suspect();
    });
    saved = {publisher_.folder_of(manifest), manifest.identity.sequence};
  }
  if (may_link)
    sharing_.note_saved(context_, saved.path, request.metadata.kind, std::move(job.written),
                        team_.is_leader() ? &publisher_ : nullptr);
  return saved;
}

}  // namespace ckpt::internal
