#include "store/writer.hpp"

#include <algorithm>
#include <cerrno>
#include <cstdint>
#include <string>
#include <utility>
#include <vector>

#include "base/names.hpp"
#include "events/events.hpp"
#include "formats/fail.hpp"
#include "formats/native/hash.hpp"
#include "formats/native/manifest.hpp"
#include "store/leftovers.hpp"
#include "store/locks.hpp"
#include "store/membership.hpp"
#include "store/prune_plan.hpp"
#include "store/removal.hpp"
#include "store/repair.hpp"
#include "store/rewind.hpp"
#include "store/state.hpp"
#include "store/state_check.hpp"
#include "store/visibility.hpp"

namespace ckpt::internal {
namespace {

// Other ranks may have written their files on other hosts, so `may_wait` allows time for a stale cache to
// expire.
void check_sizes(FileSystem& fs, const Path& folder, const Manifest& manifest, bool may_wait) {
  for (const FileEntry& file : manifest.files) {
    const auto is_whole = [&] { return has_size(fs, folder / file.name, file.size); };
    if (wait_until_visible(is_whole, may_wait ? longest_cache_seconds : 0)) continue;
    fail(ErrorCode::io,
         "{} does not have the {} bytes that were written to it, so the checkpoint is not committed",
         (folder / file.name).native(), file.size);
  }
}

}  // namespace

StoreWriter::StoreWriter(const Context& context, const Retention& wanted, WriterKind kind, bool has_mirror)
    : context_(context),
      policy_(context, wanted, [this](const std::string& message) { warn_once(message); }) {
  FileSystem& fs = *context_.fs;
  if (fs.status(context_.directory / origin_name) && fs.status(context_.directory / manifest_name)) {
    fail(ErrorCode::invalid_argument,
         "{} is one checkpoint; give the run's directory, or copy it into a new one",
         context_.directory.native());
  }
  create_directories(fs, context_.directory);
  const std::string place = directory_token(context_);
  file_.emplace(context_, place + random_hex(), kind == WriterKind::trainer);
  // Machines from one image may have the same path and inode, and a mirror must tell their saves apart.
  const std::string boot = has_mirror ? to_hex(checksum_of(bytes_of(context_.host.boot))) : "";
  line_token_ = kind == WriterKind::single_save ? place + boot : file_->token();

  const Lock lock = lock_store(context_);
  lock_ = lock_writer(context_);
  if (lock_.unsupported) {
    context_.log.warn(
        "{} is on a file system without locks; start one trainer only, and let it do the pruning",
        context_.directory.native());
  }
  open_catalog(kind);
  clear_traces_of_mirror(*catalog_, has_mirror);
  clear_leftovers(*catalog_);
  policy_.reload();
  // In a store with checkpoints the policy is applied only after a resume, so that a mistyped path does not
  // change another run's policy.
  if (!has_mirror && !catalog_->has_history()) policy_.merge(*catalog_);
  known_moves_ = catalog_->state().moves.size();
  file_->announce();
}

StoreWriter::~StoreWriter() {
  file_->mark_stopped();
  file_->write_phase();
}

void StoreWriter::open_catalog(WriterKind kind) {
  try {
    rebuild_if_lost(catalog_.emplace(context_));
    check_state_is_current(*catalog_);
  } catch (const Error& error) {
    if (error.code() != ErrorCode::damaged || kind != WriterKind::single_save) throw;
    repair_and_warn(context_);
    catalog_.emplace(context_);
    has_repaired_ = true;
  }
  known_state_.emplace(*catalog_);
}

void StoreWriter::reopen() {
  const Lock lock = lock_store(context_);
  catalog_->rescan();
  check_state_is_current(*catalog_);
  known_state_.emplace(*catalog_);
  known_moves_ = catalog_->state().moves.size();
  if (!is_registered()) registered_from_.reset();
  policy_.reload();
  if (catalog_->state().is_mirrored && !catalog_->has_history()) policy_.merge(*catalog_);
}

// The caller holds the store lock.
void StoreWriter::reload_state() {
  check_not_superseded();
  if (known_state_->reload(*catalog_)) restore_own_files();
}

void StoreWriter::continue_from(const Catalog& seen, const Item& item) {
  parent_ = item.name();
  std::int64_t last = item.sequence;
  const auto follows = [&](const Item& it) { return it.live && it.is_sound() && it.sequence > last; };
  // Weights that were scored at this step stay on the live line, because they may be the best.
  for (const Item& it : seen.items()) {
    if (follows(it) && it.entry.step == item.entry.step && it.is_good() && !is_resume_point(*it.metadata()))
      last = it.sequence;
  }
  branch_from_ = std::ranges::any_of(seen.items(), follows) ? std::optional(last) : std::nullopt;
  if (policy_.is_merged()) return;
  try {
    const Lock lock = lock_store(context_);
    reload_state();
    policy_.merge(*catalog_);
  } catch (const Error& error) {
    warn_once(error.what());  // The first save tries again.
  }
}

// Records in state.json this writer's token, and the rollback if the resume skipped newer checkpoints. Both
// must be there before a new checkpoint relies on them.
void StoreWriter::register_writer_and_branch() {
  const bool has_lost_files = registered_from_ && !context_.fs->status(context_.directory / state_name);
  if (is_registered() && !has_lost_files && policy_.is_merged() && !branch_from_ &&
      catalog_->is_state_stored())
    return;
  const Lock lock = lock_store(context_);
  reload_state();
  policy_.merge(*catalog_);
  StoreState state = catalog_->state();
  const std::int64_t first = registered_from_.value_or(catalog_->next_sequence());
  if (!is_registered()) state.writers[first] = line_token_;
  // Release 0.1.0 did not list the checkpoints that have metrics.
  for (const Item& item : catalog_->items()) {
    if (item.ours && (item.entry.has_recorded_metrics || item.lacks_score))
      state.scored.insert(item.sequence);
  }
  if (branch_from_) add_move(state, move_to(*catalog_, *branch_from_, false));
  // The count is updated first, because a write that reports failure may still have happened.
  known_moves_ = state.moves.size();
  if (!catalog_->is_state_stored() || state != catalog_->state()) catalog_->store_state(std::move(state));
  known_state_->note_written(*catalog_);
  if (branch_from_) note_event(context_, "rolled back", parent_, "resume passed over what followed it");
  branch_from_.reset();
  registered_from_ = first;
}

// This is false again if state.json has been replaced by an older one.
bool StoreWriter::is_registered() const {
  const auto& writers = catalog_->state().writers;
  return !writers.empty() && writers.rbegin()->second == line_token_;
}

// Someone has emptied the directory under this trainer. The caller holds the store lock.
void StoreWriter::restore_own_files() {
  context_.log.warn(
      "the files of {} were removed while the trainer was running; the trainer writes state.json and "
      "ckpt.toml again",
      context_.directory.native());
  catalog_->forget_vanished();
  try {
    policy_.restore_file();
    file_->announce();
  } catch (const Error& error) {
    warn_once(error.what());
  }
}

void StoreWriter::check_not_superseded() {
  try {
    file_->check_not_taken_over();
    const auto state = read_state(context_);
    if (state && state->moves.size() > known_moves_) {
      fail(ErrorCode::busy, "{} was rolled back from another host; restart the trainer",
           context_.directory.native());
    }
  } catch (const Error& error) {
    if (error.code() == ErrorCode::busy) throw;
    warn_once(error.what());  // An unreadable record is no reason to give up a checkpoint.
  }
}

// A name that is free here may be taken in the mirror, by another machine or by an evicted checkpoint.
std::string StoreWriter::next_name(std::int64_t step, int attempt) {
  if (!catalog_->state().is_mirrored) return folder_name(step, attempt);
  return folder_name(step, ++attempts_[step], file_->token().substr(file_->token().size() - suffix_digits));
}

std::string StoreWriter::create_folder(std::int64_t step) {
  for (int attempt = 1;; ++attempt) {
    std::string name = next_name(step, attempt);
    try {
      context_.fs->create_directory(context_.directory / name);
      not_discarded_.erase(name);
      return name;
    } catch (const SystemError& error) {
      if (error.number() != EEXIST) throw;
    }
  }
}

std::string StoreWriter::add_origin(Manifest& manifest) const {
  std::string origin = encode_origin(
      {manifest.identity, context_.host.name, context_.host.boot, parent_, manifest.metadata.kind});
  manifest.files.push_back({std::string(origin_name), origin.size(), checksum_of(bytes_of(origin))});
  return origin;
}

void StoreWriter::write_origin(Manifest& manifest) {
  FileSystem& fs = *context_.fs;
  const Path folder = context_.directory / manifest.identity.id;
  marker_ = new_save_marker(folder);
  fs.create(marker_)->close();
  // Without this sync, a power cut could leave files with no marker to prove that they are unfinished.
  sync_directory(fs, folder);
  write_file(fs, folder / origin_name, add_origin(manifest));
  // Without this sync, a power cut could leave data with no origin to prove that it is ours.
  sync_directory(fs, folder);
}

void StoreWriter::publish(const Manifest& manifest) {
  FileSystem& fs = *context_.fs;
  const Path folder = context_.directory / manifest.identity.id;
  if (manifest.metadata.at.world_size > 1) check_sizes(fs, folder, manifest, true);
  // The manifest's temporary file is a marker too, so the folder has one until the moment of the commit.
  PendingFile pending(fs, folder / manifest_name, encode_manifest(manifest));
  sync_directory(fs, folder);
  sync_directory(fs, context_.directory);

  Lock lock;
  try {
    lock = lock_store(context_);
  } catch (const Error& error) {
    // The commit goes on without the lock. Adding a checkpoint is safe, so a hung pruner must not prevent it.
    warn_once(error.what());
  }
  check_not_superseded();
  check_sizes(fs, folder, manifest, false);
  try {
    remove_save_marker(fs, marker_);
    pending.publish();
  } catch (...) {
    // The folder is removed while the lock is still held, so that no pruner relies on it.
    discard(manifest.identity.id);
    throw;
  }
}

// Once later checkpoints follow it, only this writer knows that the folder holds a failed save. So it tries
// again before each prune.
void StoreWriter::discard(const std::string& name) {
  not_discarded_.erase(name);
  try {
    remove_checkpoint(context_, name);
  } catch (const Error& error) {
    not_discarded_.insert(name);
    warn_once(fmt::format("the folder of a failed save could not be removed: {}", error.what()));
  }
}

void StoreWriter::reload_in_catalog(const std::string& name) {
  try {
    catalog_->reload({name});
  } catch (const Error& error) {
    warn_once(error.what());
  }
}

void StoreWriter::give_up(const Manifest& manifest) {
  discard(manifest.identity.id);
  reload_in_catalog(manifest.identity.id);
}

Manifest StoreWriter::next_manifest(const Metadata& metadata, const std::function<std::string()>& name) {
  register_writer_and_branch();
  // This writer never reuses the number of a failed save, because a pruner may have seen it.
  last_sequence_ = std::max(last_sequence_ + 1, catalog_->next_sequence());
  Manifest manifest{.identity = {name(), catalog_->state().store, last_sequence_, line_token_},
                    .parent = parent_,
                    .metadata = metadata,
                    .windows = live_windows(*catalog_)};
  std::set<std::string> earlier;
  for (const auto& [folder, identity] : catalog_->state().adopted) earlier.insert(identity.store);
  manifest.earlier_stores.assign(earlier.begin(), earlier.end());
  return manifest;
}

std::pair<Manifest, std::string> StoreWriter::begin_elsewhere(const Metadata& metadata) {
  Manifest manifest = next_manifest(metadata, [&] { return next_name(metadata.at.step, 1); });
  std::string origin = add_origin(manifest);
  return {std::move(manifest), std::move(origin)};
}

Manifest StoreWriter::begin(const Metadata& metadata) {
  Manifest manifest = next_manifest(metadata, [&] { return create_folder(metadata.at.step); });
  try {
    write_origin(manifest);
  } catch (...) {
    give_up(manifest);
    throw;
  }
  return manifest;
}

void StoreWriter::commit(const Manifest& manifest) {
  const std::string& name = manifest.identity.id;
  try {
    publish(manifest);
  } catch (...) {
    give_up(manifest);
    throw;
  }
  reload_in_catalog(name);
  note_saved(manifest);
}

// The first save also syncs the directory, which makes the new event log's name durable. If a power cut lost
// the log, the next save's marker would not prove that save to be unfinished (see marker_in()).
void StoreWriter::note_saved(const Manifest& manifest) {
  parent_ = manifest.identity.id;
  note_event(context_, "saved", manifest.identity.id,
             fmt::format("{}: {}", name_of(manifest.metadata.kind), manifest.metadata.reason));
  try {
    if (manifest.parent.empty()) sync_directory(*context_.fs, context_.directory);
  } catch (const Error&) {
    // Ignored: the checkpoint itself is durable.
  }
}

void StoreWriter::warn_once(const std::string& message) {
  // Messages are compared without their digits, because the numbers in the same warning change with each
  // save.
  std::string kind = message;
  std::erase_if(kind, [](char character) { return character >= '0' && character <= '9'; });
  if (warned_.insert(kind).second) context_.log.warn("{}", message);
}

void StoreWriter::mark_finished() {
  file_->mark_finished();
  // The mirror gets the file before this writer ends.
  if (catalog_->state().is_mirrored) file_->write_phase();
  if (awaits_first_score_) warn_once(missing_metric_warning(policy()));
}

}  // namespace ckpt::internal
