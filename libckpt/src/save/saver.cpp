#include "save/saver.hpp"

#include <bit>

#include "base/parallel.hpp"
#include "events/events.hpp"
#include "formats/fail.hpp"
#include "formats/text/units.hpp"
#include "pipeline/per_rank_state.hpp"
#include "save/joint_save.hpp"
#include "save/rules.hpp"

namespace ckpt::internal {
namespace {

[[noreturn]] void fail_unsaved(ErrorCode code, const SaveRequest& request, std::string_view cause) {
  fail(code, "step {} was not saved: {}; earlier checkpoints are untouched", request.metadata.at.step, cause);
}

}  // namespace

Saver::Saver(const Context& context, const Options& options, Team& team)
    : context_(context),
      options_(options),
      team_(team),
      publisher_(context, options, team.is_leader()),
      snapshot_writer_(worker_count(options.threads)) {}

void Saver::drain() noexcept {
  try {
    finish_copy();
  } catch (const std::exception& error) {
    context_.log.write(LogLevel::error, error.what());
  }
  if (under_way_.valid()) under_way_.wait();
}

void Saver::wait() {
  finish_copy();
  if (under_way_.valid()) under_way_.get();
}

std::unique_ptr<LateCopy> Saver::try_to_stage(Snapshot& snapshot, const SaveRequest& request) {
  if (request.durable || !options_.async) return nullptr;
  const bool fits = options_.max_staging_bytes.value_or(snapshot.bytes) >= snapshot.bytes &&
                    snapshot_writer_.staging.missing_bytes(snapshot.chunks) <= request.spare_bytes &&
                    !request.low_memory;
  try {
    if (fits && request.watch) return snapshot_writer_.stage_late(snapshot);
    if (fits) snapshot_writer_.stage(snapshot);
  } catch (const std::bad_alloc&) {
    // Ignored: the save is streamed instead, which needs no staging memory.
  }
  if (!snapshot.staged) {
    release_staging();
    context_.log.info("there is no room to stage {}; training waits while it is written",
                      format_size(snapshot.bytes));
  }
  return nullptr;
}

Manifest Saver::begin(Metadata metadata) {
  return publisher_.begin(classified(std::move(metadata), major_every(), context_.now()));
}

void Saver::save(const std::function<Map()>& capture, SaveRequest request) {
  request.metadata = classified(std::move(request.metadata), major_every(), context_.now());
  const std::int64_t step = request.metadata.at.step;
  const auto job = std::make_shared<Job>(Job{std::move(request)});
  if (!team_.is_alone() && !job->request.metadata.first_rank_only)
    job->round = team_.next_round("save", step, fmt::format("to save step {}", step));

  if (job->request.low_memory) release_staging();
  try {
    job->snapshot =
        std::make_unique<Snapshot>(capture(), options_.config, job->round ? team_.partition() : Partition{});
    // Replicas are compared at saves 1, 2, 4, 8 and so on. That costs a copy for each tensor, and state that
    // is wrongly taken for replicated shows early.
    if (job->round && std::has_single_bit(++joint_saves_)) job->samples = sample_replicas(*job->snapshot);
    SaveRequest::FindChanged find_changed = job->request.watch ? job->request.watch() : nullptr;
    if (auto copy = try_to_stage(*job->snapshot, job->request)) {
      late_ = {job, std::move(find_changed), std::move(copy)};
      return;
    }
  } catch (...) {
    withdraw(*job);
    throw;
  }
  start_write(job);
}

// Called while an exception is being handled, so that the other ranks need not wait for this one.
void Saver::withdraw(const Job& job) noexcept {
  if (job.round) withdraw_from_save(team_, *job.round, std::current_exception());
}

// A failure is kept for the next wait(), like one in the background, so that it can't interrupt an
// optimizer's step.
void Saver::finish_copy(std::string_view fault) {
  if (!late_) return;
  const LateJob late = std::move(*late_);
  late_.reset();
  try {
    const auto sampled = late.copy->finish();
    const auto changed = sampled ? sampled : late.find_changed();
    if (!fault.empty()) fail_unsaved(ErrorCode::invalid_state, late.job->request, fault);
    if (changed)
      fail_unsaved(ErrorCode::invalid_state, late.job->request,
                   *changed + " changed before before_update() was called");
  } catch (const std::exception& error) {
    context_.log.write(LogLevel::error, error.what());
    note_event(context_, "save failed", "", error.what());
    withdraw(*late.job);
    std::promise<void> failed;
    failed.set_exception(std::current_exception());
    under_way_ = failed.get_future();
    return;
  }
  start_write(late.job);
}

void Saver::start_write(const std::shared_ptr<Job>& job) {
  publisher_.start_save();
  // A snapshot that is not staged points into the live tensors, so the trainer must wait for its write.
  if (!job->snapshot->staged) return write(*job);

  const auto write_and_log = [this, job] {
    // The snapshot is freed on this thread too, because with many tensors that takes a while.
    const ScopeExit free_snapshot([&] { job->snapshot.reset(); });
    try {
      write(*job);
    } catch (const std::exception& error) {
      context_.log.write(LogLevel::error, error.what());
      throw;
    }
  };
  try {
    under_way_ = std::async(std::launch::async, write_and_log);
  } catch (const std::exception&) {
    write_and_log();  // There is no thread to be had, or no memory for one.
  }
}

void Saver::write(const Job& job) {
  const ScopeExit end_save([this] { publisher_.end_save(); });
  const double started = steady_seconds();
  publisher_.check_room(job.snapshot->bytes * static_cast<std::uint64_t>(job.snapshot->partition.world_size));
  std::string id;
  try {
    id = commit(job);
  } catch (const Error& error) {
    if (team_.is_leader()) note_event(context_, "save failed", "", error.what());
    fail_unsaved(error.code(), job.request, error.what());
  }
  save_seconds_ = steady_seconds() - started;
  if (!team_.is_leader()) return;
  context_.log.info("saved {} ({}) in {:.2f} s", id, job.request.metadata.reason, save_seconds_.load());
  publisher_.after_commit(id);
}

std::string Saver::commit(const Job& job) {
  const SaveRequest& request = job.request;
  Snapshot& snapshot = *job.snapshot;
  const bool may_link = options_.share_unchanged && request.metadata.kind == Kind::minor &&
                        !request.low_memory && snapshot.bytes >= min_shared_bytes;
  // A checkpoint from an earlier start holds the files of all ranks, so only a save by one rank looks for
  // one.
  if (may_link && !job.round)
    publisher_.with_writer([&](StoreWriter& writer) { sharing_.look_in(writer.catalog()); });

  Written written;
  const auto write_data = [&](const Path& file) -> const Written& {
    written = snapshot_writer_.write(snapshot, *context_.fs, file, request.low_memory,
                                     may_link ? sharing_.earlier() : nullptr);
    return written;
  };
  std::string id;
  if (job.round) {
    const JointSave save{team_,       context_,         *job.round, snapshot,
                         job.samples, request.metadata, write_data, request.suspect};
    id = team_.is_leader() ? save.lead(publisher_, differing_parts_) : save.follow();
  } else {
    Manifest manifest = publisher_.begin(request.metadata);
    publisher_.commit(manifest, [&](const Path& folder, Manifest& filled) {
      write_index(write_data(folder / data_name(0)), snapshot.trees, *context_.fs, folder, filled);
      if (request.suspect) filled.metadata.suspect = request.suspect();
    });
    id = manifest.identity.id;
  }
  if (may_link)
    sharing_.note_saved(context_, id, std::move(written), team_.is_leader() ? &publisher_ : nullptr);
  return id;
}

}  // namespace ckpt::internal
