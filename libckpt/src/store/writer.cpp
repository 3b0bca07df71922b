#include "store/writer.hpp"

#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <cstdint>
#include <exception>
#include <string>
#include <utility>
#include <vector>

#include "base/names.hpp"
#include "events/events.hpp"
#include "formats/fail.hpp"
#include "formats/native/hash.hpp"
#include "formats/native/manifest.hpp"
#include "retention/settings.hpp"
#include "store/locks.hpp"
#include "store/policy_file.hpp"
#include "store/prune.hpp"
#include "store/removal.hpp"
#include "store/repair.hpp"
#include "store/state.hpp"
#include "store/state_check.hpp"
#include "store/visibility.hpp"

namespace ckpt::internal {
namespace {

// A crash while a folder is made or removed leaves it empty, or with a marker and at most a torn origin.
bool holds_nothing(const Item& item) {
  const Entry& entry = item.entry;
  return entry.status == Status::incomplete && !entry.origin && !entry.has_data && !entry.is_symlink &&
         entry.name.starts_with(folder_name(entry.step, 1));
}

bool remove_if_empty(FileSystem& fs, const Path& folder) {
  if (!fs.list(folder).empty()) return false;
  fs.remove_directory(folder);
  return true;
}

// Other ranks may have written their files on other hosts, so for those a stale view is waited out.
void check_sizes(FileSystem& fs, const Path& folder, const Manifest& manifest, bool may_wait) {
  for (const FileEntry& file : manifest.files) {
    const auto is_whole = [&] { return has_size(fs, folder / file.name, file.size); };
    if (wait_until_visible(is_whole, may_wait ? longest_cache_seconds : 0)) continue;
    fail(ErrorCode::io, "{} does not have the {} bytes that were written", (folder / file.name).native(),
         file.size);
  }
}

}  // namespace

StoreWriter::StoreWriter(const Context& context, const Retention& wanted)
    : context_(context),
      record_{random_hex(), context.host, getpid(), context.now()},
      line_token_(record_.token),
      wanted_(to_settings(from_settings(to_settings(wanted)))) {
  FileSystem& fs = *context_.fs;
  if (fs.status(context_.directory / origin_name) && fs.status(context_.directory / manifest_name)) {
    fail(ErrorCode::invalid_argument,
         "{} is one checkpoint; give the run's directory, or copy it into a new one",
         context_.directory.native());
  }
  create_directories(fs, context_.directory);

  const Lock lock = lock_store(context_);
  lock_ = lock_writer(context_);
  if (lock_.unsupported) {
    context_.log.warn(
        "{} is on a file system without locks; start one trainer only, and let it do the pruning",
        context_.directory.native());
  }
  catalog_.emplace(context_);
  rebuild_if_lost(*catalog_);
  check_state_is_current(*catalog_);
  clear_leftovers();
  policy_ = from_settings(*wanted_);  // This holds for as long as ckpt.toml can't be read.
  reload_policy();
  // In a store with checkpoints the policy is applied only after a resume, so that a mistyped path does not
  // change another run's policy.
  if (!catalog_->has_checkpoints()) apply_wanted_policy();
  known_moves_ = catalog_->state().moves.size();
  announce();
}

StoreWriter::~StoreWriter() {
  try {
    if (record_.phase == WriterRecord::Phase::running) record_.phase = WriterRecord::Phase::stopped;
    const auto on_disk = read_writer(context_);
    if (!announced_ || (on_disk && on_disk->token == record_.token)) {
      replace_file(*context_.fs, context_.directory / writer_name, encode_writer(record_));
    }
  } catch (const std::exception& error) {
    context_.log.write(LogLevel::info, error.what());
  }
}

// Writes writer.json, which also shows at once whether the file system can rename. A full disk only causes a
// warning, because it must not stop a resume.
void StoreWriter::announce() {
  try {
    replace_file(*context_.fs, context_.directory / writer_name, encode_writer(record_));
    announced_ = true;
  } catch (const Error& error) {
    if (error.code() != ErrorCode::no_space) throw;
    context_.log.warn("{}", error.what());
  }
}

void StoreWriter::clear_leftovers() {
  FileSystem& fs = *context_.fs;
  std::vector<std::string> cleared;
  for (const Item& item : catalog_->items()) {
    if (!item.leftover && !holds_nothing(item)) continue;
    try {
      const bool is_gone = item.entry.has_marker ? remove_leftover(context_, item.name())
                                                 : remove_if_empty(fs, context_.directory / item.name());
      if (!is_gone) continue;
      cleared.push_back(item.name());
      if (!item.leftover) continue;
      context_.log.warn("{} is incomplete, left by a process that was cut short; it has been removed",
                        item.name());
      note_event(context_, "deleted", item.name(), "left by a writer that is gone");
    } catch (const Error& error) {
      context_.log.warn("{}", error.what());
    }
  }
  catalog_->reload(cleared);
  for (const std::string& name : fs.list(context_.directory)) {
    if (is_stale_temporary(name)) remove_file_if_there(fs, context_.directory / name);
  }
  // The last writer may have been killed between renaming its manifest and making that durable.
  if (const Item* latest = catalog_->latest(); latest && latest->is_sound()) {
    sync_directory(fs, context_.directory / latest->name());
  }
}

// The caller holds the store lock.
void StoreWriter::apply_wanted_policy() {
  if (!wanted_) return;
  try {
    policy_ = merge_trainer_policy(context_, *wanted_, catalog_->state().trainer_policy);
  } catch (const Error& error) {
    // No fault in ckpt.toml may prevent a checkpoint. Each save tries again.
    return warn_once(fmt::format("nothing is pruned: {}", error.what()));
  }
  if (!catalog_->is_state_stored() || catalog_->state().trainer_policy != wanted_) {
    StoreState state = catalog_->state();
    state.trainer_policy = wanted_;
    catalog_->store_state(std::move(state));
  }
  wanted_.reset();
}

void StoreWriter::continue_from(const Item& item) {
  parent_ = item.name();
  const auto follows = [&](const Item& it) {
    return it.live && it.is_sound() && it.sequence > item.sequence;
  };
  branch_from_ =
      std::ranges::any_of(catalog_->items(), follows) ? std::optional(item.sequence) : std::nullopt;
  if (!wanted_) return;
  try {
    const Lock lock = lock_store(context_);
    catalog_->reload_state();
    apply_wanted_policy();
  } catch (const Error& error) {
    warn_once(error.what());  // The first save tries again.
  }
}

// Records in state.json this writer's token, and the rollback if the resume skipped newer checkpoints. Both
// must be there before a new checkpoint relies on them.
void StoreWriter::register_writer_and_branch() {
  const bool has_lost_files = registered_from_ && !context_.fs->status(context_.directory / state_name);
  if (is_registered() && !has_lost_files && !wanted_ && !branch_from_ && catalog_->is_state_stored()) return;
  const Lock lock = lock_store(context_);
  check_not_superseded();
  catalog_->reload_state();
  if (has_lost_files) restore_own_files();
  apply_wanted_policy();
  StoreState state = catalog_->state();
  const std::int64_t first = registered_from_.value_or(catalog_->next_sequence());
  if (!is_registered()) state.writers[first] = line_token_;
  if (branch_from_) state.moves.push_back(catalog_->move_to(*branch_from_, false));
  // The count is updated first, because a write that reports failure may still have happened.
  known_moves_ = state.moves.size();
  if (!catalog_->is_state_stored() || state != catalog_->state()) catalog_->store_state(std::move(state));
  if (branch_from_) note_event(context_, "rolled back", parent_, "resume passed over what followed it");
  branch_from_.reset();
  registered_from_ = first;
}

// This is false again if state.json has been replaced by an older one.
bool StoreWriter::is_registered() const {
  const auto& writers = catalog_->state().writers;
  return !writers.empty() && writers.rbegin()->second == line_token_;
}

// Someone has emptied the directory under this trainer. The caller holds the store lock, and writes the
// state.
void StoreWriter::restore_own_files() {
  context_.log.warn("the files of {} were removed under its trainer; it writes its state and policy again",
                    context_.directory.native());
  catalog_->forget_vanished();
  try {
    if (!context_.fs->status(context_.directory / policy_name)) write_policy(context_, policy_);
    announce();
  } catch (const Error& error) {
    warn_once(error.what());
  }
}

// The directory's inode tells it from a copy at the same path on another machine.
void StoreWriter::share_token_with_single_saves() {
  const std::uint64_t inode = context_.fs->status(context_.directory).value_or(FileStatus{}).inode;
  const std::string place = fmt::format("{} {}", context_.fs->resolve(context_.directory).native(), inode);
  line_token_ = to_hex(checksum_of(bytes_of(place)));
}

// Throws ErrorCode::busy if another host has taken the store over or rolled it back. Where locks do not reach
// across hosts, only this check keeps two writers from mixing their lines.
void StoreWriter::check_not_superseded() {
  try {
    const auto writer = announced_ ? read_writer(context_) : std::nullopt;
    if (writer && writer->token != record_.token) {
      fail(ErrorCode::busy, "another trainer (host {}, pid {}) has taken over {}", writer->host.name,
           writer->pid, context_.directory.native());
    }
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

std::string StoreWriter::create_folder(std::int64_t step) {
  for (int attempt = 1;; ++attempt) {
    std::string name = folder_name(step, attempt);
    try {
      context_.fs->create_directory(context_.directory / name);
      return name;
    } catch (const SystemError& error) {
      if (error.number() != EEXIST) throw;
    }
  }
}

void StoreWriter::write_origin(Manifest& manifest) {
  FileSystem& fs = *context_.fs;
  const Path folder = context_.directory / manifest.identity.id;
  marker_ = new_marker(folder);
  fs.create(marker_)->close();
  // Without this sync, a power cut could leave files with no marker to prove that they are unfinished.
  sync_directory(fs, folder);
  const std::string origin = encode_origin(
      {manifest.identity, context_.host.name, context_.host.boot, parent_, manifest.metadata.kind});
  write_file(fs, folder / origin_name, origin);
  // Without this sync, a power cut could leave data with no origin to prove that it is ours.
  sync_directory(fs, folder);
  manifest.files.push_back({std::string(origin_name), origin.size(), checksum_of(bytes_of(origin))});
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
    fs.remove_file(marker_);  // This fails if a pruner has claimed the folder.
    pending.publish();
  } catch (...) {
    // The folder is removed while the lock is still held, so that no pruner relies on it.
    discard(manifest.identity.id);
    throw;
  }
}

void StoreWriter::discard(const std::string& name) {
  try {
    remove_checkpoint(context_, name);
  } catch (const Error& error) {
    context_.log.warn("a failed save could not be cleared away: {}", error.what());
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

Manifest StoreWriter::begin(const Metadata& metadata) {
  register_writer_and_branch();
  // This writer never reuses the number of a failed save, because a pruner may have seen it.
  last_sequence_ = std::max(last_sequence_ + 1, catalog_->next_sequence());
  Manifest manifest{
      .identity = {create_folder(metadata.at.step), catalog_->state().store, last_sequence_, line_token_},
      .parent = parent_,
      .metadata = metadata};
  std::set<std::string> earlier;
  for (const auto& [folder, identity] : catalog_->state().adopted) earlier.insert(identity.store);
  manifest.earlier_stores.assign(earlier.begin(), earlier.end());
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
  parent_ = name;
  note_event(context_, "saved", name,
             fmt::format("{}: {}", name_of(manifest.metadata.kind), manifest.metadata.reason));
}

void StoreWriter::warn_once(const std::string& message) {
  // Messages are compared without their digits, because the numbers in the same warning change with each
  // save.
  std::string kind = message;
  std::erase_if(kind, [](char character) { return character >= '0' && character <= '9'; });
  if (warned_.insert(kind).second) context_.log.warn("{}", message);
}

void StoreWriter::reload_policy() {
  try {
    if (context_.fs->status(context_.directory / policy_name)) policy_ = read_policy(context_);
  } catch (const Error& error) {
    warn_once(fmt::format("nothing is pruned: {}", error.what()));
  }
}

void StoreWriter::check_may_prune() {
  if (registered_from_ && !is_registered()) {
    check_state_is_current(*catalog_);
    fail(ErrorCode::damaged, "{} has been replaced by an older one", state_name);
  }
  if (!context_.fs->status(context_.directory / policy_name))
    fail(ErrorCode::not_found, "{} is missing", (context_.directory / policy_name).native());
}

std::uint64_t StoreWriter::make_room(std::uint64_t bytes, bool dry_run) {
  reload_policy();
  if (policy_.max_bytes.value_or(0) == 0) return 0;
  try {
    catalog_->reload_state();
    check_may_prune();
    return internal::make_room(*catalog_, bytes, dry_run);
  } catch (const Error& error) {
    warn_once(fmt::format("nothing is pruned: {}", error.what()));
    return 0;
  }
}

void StoreWriter::prune() {
  try {
    catalog_->reload_state();
    check_may_prune();
    const auto [policy, report] = prune_as_writer(*catalog_);
    policy_ = policy;
    for (const std::string& warning : report.warnings) warn_once(warning);
    for (const std::string& error : report.errors) warn_once(error);
  } catch (const Error& error) {
    warn_once(fmt::format("nothing is pruned: {}", error.what()));
  }
}

}  // namespace ckpt::internal
