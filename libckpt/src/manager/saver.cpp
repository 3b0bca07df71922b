#include "manager/saver.hpp"

#include <bit>
#include <system_error>
#include <utility>

#include "formats/fail.hpp"
#include "formats/text/units.hpp"
#include "pipeline/parallel.hpp"
#include "ranks/joint_save.hpp"
#include "ranks/own_state.hpp"

namespace ckpt::internal {

Saver::Saver(const Context& context, const Options& options, bool leads)
    : context_(context), options_(options), snapshot_writer_(worker_count(options.threads)) {
  if (!leads) return;
  writer_.emplace(context, options.retention);
  note_policy();
  if (const Item* latest = writer_->catalog().latest()) expected_bytes_ = latest->entry.bytes;
  check_disk();
}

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
                    !request.frugal;
  try {
    if (fits && request.watch) return snapshot_writer_.stage_late(snapshot);
    if (fits) snapshot_writer_.stage(snapshot);
  } catch (const std::bad_alloc&) {
    // Ignored: streaming needs no such memory.
  }
  if (!snapshot.staged) {
    release_staging();
    context_.log.info("there is no room to stage {}; training waits while it is written",
                      format_size(snapshot.bytes));
  }
  return nullptr;
}

void Saver::save(const std::function<Map()>& capture, const Value& config, const SaveRequest& request) {
  if (request.frugal) release_staging();
  std::shared_ptr<Snapshot> snapshot;
  Map samples;
  try {
    Team* team = request.team;
    snapshot =
        std::make_shared<Snapshot>(capture(), config, team ? Seat{team->rank(), team->size()} : Seat{});
    // Ever more rarely: it takes a copy per tensor, and state that is not replicated shows early.
    if (team && std::has_single_bit(++joint_saves_)) samples = sample_replicas(*snapshot);
    SaveRequest::Changed changed = request.watch ? request.watch() : nullptr;
    if (auto copy = try_to_stage(*snapshot, request)) {
      late_ = {snapshot, std::move(samples), request, std::move(changed), std::move(copy)};
      return;
    }
  } catch (...) {
    if (request.team) withdraw_from_save(*request.team, request.meeting, std::current_exception());
    throw;
  }
  snapshot->staged ? write_in_background(snapshot, std::move(samples), request)
                   : write(*snapshot, samples, request);
}

// A failure is thrown where one in the background would be, so that it can't break off an optimizer's step.
void Saver::finish_copy(std::string_view fault) {
  if (!late_) return;
  LateSave save = std::move(*late_);
  late_.reset();
  try {
    const auto sampled = save.copy->finish();
    const auto changed = sampled ? sampled : save.changed();
    if (changed || !fault.empty()) {
      fail(ErrorCode::invalid_state, "step {} was not saved: {}; earlier checkpoints are untouched",
           save.request.metadata.at.step,
           fault.empty() ? fmt::format("{} changed before before_update() was called", changed.value_or(""))
                         : fault);
    }
  } catch (const std::exception& error) {
    context_.log.write(LogLevel::error, error.what());
    note_event(context_, "save failed", "", error.what());
    if (save.request.team)
      withdraw_from_save(*save.request.team, save.request.meeting, std::current_exception());
    std::promise<void> failed;
    failed.set_exception(std::current_exception());
    under_way_ = failed.get_future();
    return;
  }
  write_in_background(std::move(save.snapshot), std::move(save.samples), std::move(save.request));
}

void Saver::write_in_background(std::shared_ptr<Snapshot> snapshot, Map samples, SaveRequest request) {
  // The snapshot is freed on that thread too: with many tensors, that takes a while.
  auto job = [this, snapshot = std::move(snapshot), samples = std::move(samples),
              request = std::move(request)]() mutable {
    try {
      write(*std::exchange(snapshot, nullptr), samples, request);
    } catch (const std::exception& error) {
      context_.log.write(LogLevel::error, error.what());
      throw;
    }
  };
  const auto shared_job = std::make_shared<decltype(job)>(std::move(job));
  try {
    under_way_ = std::async(std::launch::async, [shared_job] { (*shared_job)(); });
  } catch (const std::system_error&) {  // no thread to be had
    (*shared_job)();
  }
}

std::string Saver::commit(Snapshot& snapshot, const Map& samples, const SaveRequest& request) {
  const bool shares = options_.share_unchanged && request.metadata.kind == Kind::minor && !request.frugal &&
                      snapshot.bytes >= least_shared_bytes;
  Catalog* catalog = writer_ ? &writer_->catalog() : nullptr;
  EarlierSave* earlier = shares ? sharing_.earlier(request.team ? nullptr : catalog) : nullptr;
  Written written;
  const auto write_data = [&](const Path& file) -> const Written& {
    return written = snapshot_writer_.write(snapshot, *context_.fs, file, request.frugal, earlier);
  };
  std::string id;
  if (request.team) {
    const JointSave save{*request.team, context_,         request.meeting, snapshot,
                         samples,       request.metadata, write_data,      request.suspect};
    id = writer_ ? save.lead(*writer_, differing_parts_) : save.follow();
  } else {
    id = writer_->commit(request.metadata, [&](const Path& folder, Manifest& manifest) {
      write_index(write_data(folder / data_name(0)), snapshot.trees, *context_.fs, folder, manifest);
      if (request.suspect) manifest.metadata.suspect = request.suspect();
    });
  }
  if (shares) sharing_.note_saved(context_, id, std::move(written), catalog);
  return id;
}

void Saver::write(Snapshot& snapshot, const Map& samples, const SaveRequest& request) {
  const std::scoped_lock guard(mutex_);
  const auto started = std::chrono::steady_clock::now();
  if (expected_bytes_ == 0)
    expected_bytes_ = snapshot.bytes * static_cast<std::uint64_t>(snapshot.seat.ranks);
  check_disk();
  std::string id;
  try {
    id = commit(snapshot, samples, request);
  } catch (const Error& error) {
    if (writer_) note_event(context_, "save failed", "", error.what());
    fail(error.code(), "step {} was not saved: {}; earlier checkpoints are untouched",
         request.metadata.at.step, error.what());
  }
  save_seconds_ = std::chrono::duration<double>(std::chrono::steady_clock::now() - started).count();
  if (!writer_) return;
  context_.log.info("saved {} ({}) in {:.2f} s", id, request.metadata.reason, save_seconds_.load());
  if (const Item* item = writer_->catalog().named(id)) {
    expected_bytes_ = item->entry.bytes;
    if (item->is_sound() && !item->metadata()->finite) {
      context_.log.warn("{} holds NaN, or its loss is not finite; resume will pass over it", id);
    }
  }
  writer_->prune();
  note_policy();
  check_disk();
}

bool Saver::check_disk() {
  if (!writer_ || !options_.health.enabled || expected_bytes_ == 0) return false;
  try {
    const std::uint64_t needed = expected_bytes_ + expected_bytes_ / 10;
    if (context_.fs->free_bytes(context_.directory) < needed) writer_->prune();
    const std::uint64_t free = context_.fs->free_bytes(context_.directory);
    if (!std::exchange(disk_low_, free < needed) && disk_low_) {
      const std::string message = fmt::format(
          "the next checkpoint needs about {} and {} has {} free; the policy lets nothing more be pruned",
          format_size(expected_bytes_), context_.directory.native(), format_size(free));
      context_.log.warn("{}", message);
      note_event(context_, "alarm", "", message);
    }
    return free < 2 * needed;
  } catch (const Error&) {
    return false;  // some file systems can't tell
  }
}

bool Saver::check_store() {
  const std::unique_lock guard(mutex_, std::try_to_lock);
  if (!guard || !writer_) return false;  // a save is under way, and checks for itself
  writer_->reload_policy();
  note_policy();
  return check_disk();
}

}  // namespace ckpt::internal
