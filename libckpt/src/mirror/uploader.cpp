#include "mirror/uploader.hpp"

#include <algorithm>
#include <utility>

#include "base/names.hpp"
#include "events/events.hpp"
#include "events/thinning.hpp"
#include "formats/fail.hpp"
#include "mirror/eviction.hpp"
#include "mirror/parts.hpp"
#include "mirror/removal.hpp"
#include "store/locks.hpp"
#include "store/policy_file.hpp"
#include "store/prune.hpp"
#include "store/verify.hpp"

namespace ckpt::internal {
namespace {

constexpr std::size_t short_log_bytes = std::size_t{256} << 10;
constexpr double long_log_seconds = 60;
constexpr int most_turns_after_failure = 16;

bool is_on_disk(const Context& local, const std::string& id) {
  return local.fs->status(local.directory / id / manifest_name).has_value();
}

}  // namespace

bool Uploader::lock_directory() {
  const Context& local = link_.local;
  if (!link_.is_recorded) return true;
  if (!lock_) lock_ = take_lock(*local.fs, local.directory / upload_lock_name, LockMode::exclusive, true);
  return static_cast<bool>(lock_);
}

// Returns the checkpoints that wait to be uploaded. It applies the policy to both places together, and leaves
// out those that the policy would not keep.
std::vector<Uploader::Waiting> Uploader::backlog(const Ownership::Reconciled& now,
                                                 const Result& so_far) const {
  const Catalog& both = now.both->catalog;
  const Retention policy = now.has_policy ? read_policy(link_.local) : Retention{};
  std::vector<const Item*> items;
  const Verdict verdict = decide(both.candidates(policy, items), policy, link_.local.now());
  const std::map<std::string, Manifest> parts = uncommitted_parts(link_.local);
  std::vector<Waiting> waiting;
  for (std::size_t position = 0; position < items.size(); ++position) {
    const Item& item = *items[position];
    const Reason reason = verdict.reasons[position];
    const std::string& id = item.name();
    if (now.scan->whole(id, *item.entry.identity())) {
      if (parts.contains(id)) note_parts_committed(link_.local, id);
      continue;
    }
    if (!keeps(reason) && parts.contains(id)) pass_over_parts(link_.local, id);
    if (!item.is_sound() || !keeps(reason) || so_far.unsendable.contains(id)) continue;
    if (!parts.contains(id) && !is_on_disk(link_.local, id)) continue;
    // A bucket has no hard links, so max_bytes may have room for a minor here and not there.
    const bool was_pruned = std::ranges::count(so_far.deleted, id) > 0 ||
                            (policy.max_bytes > 0U && reason >= Reason::last && both.mirror() &&
                             both.mirror()->find(*item.entry.identity(), id) && !parts.contains(id));
    const bool is_precious = item.pinned || item.metadata()->kind == Kind::major ||
                             (reason > Reason::no_policy && reason < Reason::last);
    if (!was_pruned) waiting.push_back({&item, is_precious});
  }
  return waiting;
}

// On a slow link the newest checkpoint and the oldest precious one take turns, so that neither starves.
const Item& Uploader::choose(const std::vector<Waiting>& backlog, const Catalog& both) {
  const auto newest = std::ranges::find(backlog, both.latest(), &Waiting::item);
  const auto precious = std::ranges::find_if(backlog, &Waiting::is_precious);
  has_sent_newest_ =
      newest != backlog.end() && (!has_sent_newest_ || precious == backlog.end() || precious == newest);
  if (has_sent_newest_) return *newest->item;
  return precious != backlog.end() ? *precious->item : *backlog.back().item;
}

// A prune on another host may not see a reader's lock, so mirror.json also names the checkpoint that is being
// uploaded.
void Uploader::note_sending(const std::string& id) const {
  const Lock lock = lock_store(link_.local);
  link_.update_record([&](MirrorRecord& record) { record.sending = id; });
}

void Uploader::send(const Ownership::Reconciled& now, const Item& item, Result& result) {
  const Context& local = link_.local;
  const std::string& id = item.name();
  note_sending(id);
  const bool is_local = is_on_disk(local, id);
  const Path top = is_local ? local.directory : parts_folder(local, id).parent_path();
  try {
    const Lock reading = take_lock(*local.fs, top / id / manifest_name, LockMode::shared, false);
    upload(link_, ownership_, *now.scan, top, id, is_local ? nullptr : others_);
  } catch (const Refusal&) {
    throw;
  } catch (const Error& error) {
    if (!local.fs->status(top / id / manifest_name)) return note_sending("");  // It was pruned just before.
    if (error.code() != ErrorCode::damaged && error.code() != ErrorCode::invalid_state) throw;
    give_up_on(item, error, result);
    return note_sending("");
  }
  if (now.scan->catalog().state().damage.contains(item.sequence))
    link_.mirror.publish(*now.scan, {.kind = Change::Kind::damage, .id = id, .sequence = item.sequence});
  checked_.insert(id);
  result.sent.push_back(id);
  bytes_sent_ += item.entry.bytes;
}

void Uploader::give_up_on(const Item& item, const Error& error, Result& result) {
  const Context& local = link_.local;
  result.unsendable[item.name()] = error.what();
  if (!is_on_disk(local, item.name())) {
    const Lock lock = lock_store(local);
    link_.update_record([&](MirrorRecord& record) { record.checkpoints.erase(item.name()); });
  } else if (error.code() == ErrorCode::damaged) {
    Catalog catalog(local);
    record_damage(catalog, item.name(), error.what());
  }
}

void Uploader::send_other_files(bool last) {
  const Context& local = link_.local;
  Texts texts;
  for (const std::string_view name : {writer_name, sizes_name, events_name}) {
    const auto status = local.fs->status(local.directory / name);
    const bool can_wait = status && status->size > short_log_bytes && !last;
    if (can_wait && steady_seconds() < log_sent_at_ + long_log_seconds) continue;
    auto text = read_file(*local.fs, local.directory / name, 8 * max_event_bytes);
    if (text && other_files_[std::string(name)] != checksum_of(bytes_of(*text)))
      texts.emplace(name, std::move(*text));
  }
  link_.mirror.put_texts(texts);
  for (const auto& [name, text] : texts) other_files_[name] = checksum_of(bytes_of(text));
  if (texts.contains(std::string(events_name))) log_sent_at_ = steady_seconds();
}

// Returns whether the mirror or the directory has changed in a way that needs a new look.
bool Uploader::tidy(const Ownership::Reconciled& now, const std::vector<Waiting>& backlog, Result& result) {
  note_sending("");
  std::set<std::string> to_resume;
  for (const auto& [item, is_precious] : backlog) {
    if (now.scan->files().has(upload_marker(item->name(), *item->entry.identity())))
      to_resume.insert(item->name());
  }
  clear_after_uploads(link_.mirror, now.scan->files(), to_resume);
  if (!now.has_policy) return false;
  if (prunes_directory_ && !result.sent.empty()) {
    Catalog local(link_.local);
    prune(local, {});
  }
  const std::size_t deleted_before = result.deleted.size();
  const auto scan_as_owner = [&] { return ownership_.reconcile().scan; };
  for (const PruneDecision& it :
       prune_mirror(link_.mirror, now.scan, scan_as_owner, {}, checked_).decisions) {
    if (!it.keep) result.deleted.push_back(it.checkpoint.id);
  }
  return result.deleted.size() > deleted_before || evict_one(link_, *now.scan, tried_to_evict_);
}

// One checkpoint that can't be read, or a mirror that is full, must not hold up the others or the prune. So a
// failure is thrown only when nothing else is left to do, or when a few more have had their turn.
Uploader::Result Uploader::catch_up(bool last) {
  if (!lock_directory())
    fail(ErrorCode::busy, "`ckpt sync` is already uploading {}", link_.local.directory.native());
  Result result;
  tried_to_evict_.clear();
  has_sent_newest_ = false;
  std::set<std::string> failed;
  std::exception_ptr failure;
  int turns_since_failure = 0;
  for (bool has_just_sent = false; !failure || ++turns_since_failure < most_turns_after_failure;) {
    const Ownership::Reconciled now = ownership_.reconcile();
    const std::vector<Waiting> all = backlog(now, result);
    bytes_in_all_ = bytes_sent_;
    for (const Waiting& it : all) bytes_in_all_ += it.item->entry.bytes;
    std::vector<Waiting> waiting = all;
    std::erase_if(waiting, [&](const Waiting& it) { return failed.contains(it.item->name()); });
    // Uploads and tidying take turns, or a long eviction would hold up the newest checkpoint.
    if (waiting.empty() || std::exchange(has_just_sent, false)) {
      if (tidy(now, all, result) && waiting.empty()) continue;
      send_other_files(last && all.empty());
      if (!waiting.empty()) continue;
      note_lost_parts(*now.scan, result);
      if (all.empty()) return result;
      break;
    }
    const Item& item = choose(waiting, now.both->catalog);
    has_just_sent = true;
    try {
      send(now, item, result);
    } catch (const Refusal&) {
      throw;
    } catch (const Error&) {
      failed.insert(item.name());
      if (!failure) failure = std::current_exception();
    }
    if (result.unsendable.contains(item.name()) && !is_on_disk(link_.local, item.name()) &&
        (!lost_ || lost_->sequence < item.sequence))
      lost_ = {item.sequence, item.name(), result.unsendable.at(item.name())};
  }
  std::rethrow_exception(failure);
}

void Uploader::note_lost_parts(const MirrorScan& scan, Result& result) {
  const Item* latest = scan.catalog().latest();
  if (lost_ && latest && latest->sequence > lost_->sequence) lost_.reset();
  if (lost_) result.unsendable.emplace(lost_->id, lost_->cause);
}

bool Uploader::send_resume_point() {
  Result result;
  while (result.sent.empty() &&
         ((others_ && Catalog(link_.local).has_checkpoints()) || !uncommitted_parts(link_.local).empty())) {
    const Ownership::Reconciled now = ownership_.reconcile();
    const std::vector<Waiting> waiting = backlog(now, result);
    const auto& items = now.both->catalog.items();
    const auto newest = std::find_if(items.rbegin(), items.rend(), [&](const Item& it) {
      return it.live && it.is_good() && is_resume_point(*it.metadata()) &&
             !result.unsendable.contains(it.name());
    });
    if (newest == items.rend() || std::ranges::count(waiting, &*newest, &Waiting::item) == 0) break;
    if (!others_ && is_on_disk(link_.local, newest->name())) break;
    send(now, *newest, result);
    if (const auto failed = result.unsendable.find(newest->name()); failed != result.unsendable.end())
      link_.local.log.warn("passing over {}, which never reached the mirror: {}", failed->first,
                           failed->second);
  }
  if (result.sent.empty()) return false;
  ownership_.reconcile();  // This puts the arrival on record.
  return true;
}

}  // namespace ckpt::internal
