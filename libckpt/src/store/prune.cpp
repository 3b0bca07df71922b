#include "store/prune.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <chrono>
#include <cstdint>
#include <map>
#include <optional>
#include <set>
#include <string>
#include <thread>
#include <utility>
#include <vector>

#include "base/names.hpp"
#include "events/events.hpp"
#include "formats/fail.hpp"
#include "retention/settings.hpp"
#include "store/locks.hpp"
#include "store/policy_file.hpp"
#include "store/prune_plan.hpp"
#include "store/removal.hpp"
#include "store/safe_removal.hpp"
#include "store/state_check.hpp"
#include "store/verify.hpp"

namespace ckpt::internal {
namespace {

// A commit waits for the store lock, so a long prune deletes in batches and releases the lock between them.
constexpr std::size_t deletions_per_batch = 100;
constexpr std::chrono::milliseconds batch_time_limit{500};
constexpr std::chrono::milliseconds pause_between_batches{5};
// Of a long keep_last or keep_major window, only about this many checkpoints are checked before a deletion.
constexpr std::size_t window_checks = 16;

// Carries out one prune of one of our own runs, and reports on it.
//
// Invariant: a folder is deleted only under the store lock, and by a plan that was made under that lock after
// the policy, state.json and the folders that the plan relies on were read again. Recorded damage is found
// again before it leads to a deletion. A sole survivor is read in full first, unless the pruner has just
// written it.
class Pruner {
 public:
  // Only the trainer gives `reload_as_writer`. `reserved_bytes` are taken off max_bytes.
  Pruner(Catalog& catalog, const PruneOptions& options, ReloadState reload_as_writer = {},
         std::uint64_t reserved_bytes = 0)
      : catalog_(catalog),
        context_(catalog.context()),
        options_(options),
        reload_as_writer_(std::move(reload_as_writer)),
        is_writer_(reload_as_writer_ != nullptr),
        reserved_bytes_(reserved_bytes) {}

  PruneReport run() && {
    load_policy();
    reload_unscored();
    if (has_leftovers() && context_.fs->status(context_.directory / store_lock_name)) {
      const Lock lock = lock_store(context_);
      probe_writer();
    }
    if (options_.dry_run) {
      if (!current_plan().to_delete().empty()) check_state_once();
      const PrunePlan plan = current_plan();
      for (const Item* item : plan.to_delete()) note_deleted(*item, plan);
    } else {
      for (bool first = true; !next_batch(current_plan()).empty(); first = false) {
        if (!first) std::this_thread::sleep_for(pause_between_batches);
        prune_one_batch();
      }
    }
    finish_report();
    return std::move(report_);
  }

 private:
  PrunePlan current_plan() const { return {catalog_, policy_, writer_gone_}; }
  bool has_leftovers() const { return std::ranges::any_of(catalog_.items(), &Item::leftover); }
  void probe_writer() { writer_gone_ = is_writer_ || is_writer_gone(context_); }

  // The trainer has just written its newest checkpoint, so after a save it does not read that back.
  bool reads_survivor() const { return !is_writer_ || reserved_bytes_ > 0; }

  // The trainer makes this check itself.
  void check_state_once() {
    if (!is_writer_ && !std::exchange(has_checked_state_, true)) check_state_is_current(catalog_);
  }

  // While one of the run's own files is missing, the policy is taken to be empty, which deletes no
  // checkpoint. That needs a warning only if something would have been deleted.
  void load_policy() {
    const std::string missing = missing_for_prune(catalog_);
    policy_ = overridden(read_policy(context_), options_.overrides);
    if (policy_.max_bytes > 0U)
      policy_.max_bytes =
          std::max<std::uint64_t>(*policy_.max_bytes - std::min(*policy_.max_bytes, reserved_bytes_), 1);
    if (missing.empty()) return;
    if (!current_plan().to_delete().empty()) report_.warnings = {"nothing is pruned, because " + missing};
    policy_ = {};
  }

  // Another process may have recorded metrics since these folders were read.
  void reload_unscored() {
    std::vector<std::string> names;
    for (const Item& item : catalog_.items()) {
      if (item.lacks_score) names.push_back(item.name());
    }
    if (!names.empty()) catalog_.reload(names);
  }

  std::vector<const Item*> next_batch(const PrunePlan& plan) const {
    std::vector<const Item*> batch;
    for (const Item* item : plan.to_delete()) {
      if (batch.size() == deletions_per_batch) break;
      if (!skipped_.contains(item->name())) batch.push_back(item);
    }
    return batch;
  }

  // Reads the sole survivor, if there is one. Returns false if the plan must be made again.
  bool is_sole_survivor_whole() {
    const PrunePlan plan = current_plan();
    const Item* survivor = plan.sole_survivor();
    if (!survivor || !verified_.insert(survivor->name()).second) return true;
    const std::string name = survivor->name();
    CheckpointInfo found;
    try {
      found = verify_item(catalog_, *survivor);
    } catch (const Error& error) {
      if (error.code() != ErrorCode::not_found) throw;
      catalog_.forget({name});
      return false;
    }
    if (found.status == Status::ok) return true;
    if (found.status != Status::damaged) throw Error(ErrorCode::io, name + ": " + found.problem);
    report_.warnings.push_back(
        fmt::format("{} is damaged, so an older checkpoint stays: {}", name, found.problem));
    record_damage(catalog_, name, found.problem);
    catalog_.reload({name});
    return false;
  }

  bool needs_damage_check(const Item& item) const {
    return item.status == Status::damaged && item.entry.status == Status::ok &&
           !confirmed_damaged_.contains(item.name());
  }

  // Verifies again the checkpoints that would be deleted because damage is on record. The record may come
  // from a process with a stale view of the files, or from before they were restored.
  void check_damage_again() {
    // The items are copied, because recording a result changes the catalog that they are in.
    std::vector<Item> recorded;
    for (const Item* item : next_batch(current_plan())) {
      if (needs_damage_check(*item)) recorded.push_back(*item);
    }
    for (const Item& item : recorded) {
      try {
        const CheckpointInfo found = verify_and_record(catalog_, item);
        const bool is_confirmed =
            found.status == Status::damaged && found.problem != item.entry.metrics_problem;
        if (is_confirmed) confirmed_damaged_.insert(item.name());
        if (!is_confirmed) skipped_[item.name()] = "its recorded damage could not be confirmed";
      } catch (const Error& error) {
        if (error.code() != ErrorCode::not_found) throw;
        catalog_.forget({item.name()});
      }
    }
  }

  // Reloads everything that the next deletions rely on. That can change the plan, so it repeats until the
  // plan relies on nothing stale.
  void refresh() {
    if (is_writer_) {
      reload_as_writer_();
    } else {
      catalog_.reload_state();
    }
    check_state_once();
    load_policy();
    if (policy_.max_bytes) catalog_.forget_vanished();
    if (has_leftovers()) probe_writer();
    std::set<std::string> fresh;
    while (true) {
      const PrunePlan plan = current_plan();
      std::vector<std::string> stale;
      for (const auto& items : {next_batch(plan), plan.relied_on(window_checks)}) {
        for (const Item* item : items) {
          if (fresh.insert(item->name()).second) stale.push_back(item->name());
        }
      }
      if (stale.empty()) return;
      catalog_.reload(stale);
    }
  }

  // A process that was killed just before its last fsync leaves a commit or a rollback that is visible, but
  // that a power cut would undo. It must be durable before anything is deleted because of it.
  void sync_before_deleting() {
    if (is_writer_) return;
    sync_directory(*context_.fs, context_.directory);
    const auto& items = catalog_.items();
    const auto newest = std::find_if(items.rbegin(), items.rend(),
                                     [](const Item& it) { return it.ours && it.entry.is_committed(); });
    if (newest != items.rend()) sync_directory(*context_.fs, context_.directory / newest->name());
  }

  void prune_one_batch() {
    const auto hold = [&] {
      check_damage_again();
      return !reads_survivor() || is_sole_survivor_whole();
    };
    const auto check_again = [&](bool is_whole) { return is_whole ? fresh_plan() : std::nullopt; };
    const auto remove = [&](const std::optional<PrunePlan>& plan) {
      if (plan) remove_batch(*plan);
    };
    remove_safely(context_, Locking::store, hold, check_again, remove);
  }

  // Returns nothing if the new plan relies on a checkpoint that has yet to be read. The next batch reads it.
  std::optional<PrunePlan> fresh_plan() {
    refresh();
    PrunePlan plan = current_plan();
    const Item* survivor = plan.sole_survivor();
    if (survivor && reads_survivor() && !verified_.contains(survivor->name())) return std::nullopt;
    if (std::ranges::any_of(next_batch(plan), [&](const Item* it) { return needs_damage_check(*it); }))
      return std::nullopt;
    return plan;
  }

  void remove_batch(const PrunePlan& plan) {
    const std::vector<const Item*> batch = next_batch(plan);
    if (batch.empty()) return;
    sync_before_deleting();
    const auto deadline = std::chrono::steady_clock::now() + batch_time_limit;
    std::vector<std::string> removed;
    for (const Item* item : batch) {
      if (remove(*item)) {
        note_event(context_, "deleted", item->name(), plan.reason(*item));
        note_deleted(*item, plan);
        removed.push_back(item->name());
      }
      if (std::chrono::steady_clock::now() > deadline) break;
    }
    catalog_.forget(removed);
  }

  bool remove(const Item& item) {
    try {
      if (item.leftover ? remove_leftover(context_, item.name()) : remove_checkpoint(context_, item.name()))
        return true;
      skipped_[item.name()] = item.leftover ? "it may have been committed since" : "open in a reader";
      return false;
    } catch (const Error& error) {
      skipped_[item.name()] = "could not be deleted";
      report_.errors.emplace_back(error.what());
      return false;
    }
  }

  void note_deleted(const Item& item, const PrunePlan& plan) {
    freed_.add(item.entry.unshared_bytes, item.entry.shared);
    deleted_.insert(item.name());
    if (!is_writer_) decisions_.insert({item.sequence, {catalog_.info(item), false, plan.reason(item)}});
  }

  void finish_report() {
    report_.freed_bytes = freed_.total();
    const PrunePlan plan = current_plan();
    for (std::string& warning : plan.warnings()) report_.warnings.push_back(std::move(warning));
    if (is_writer_) return;
    for (const Item& item : catalog_.items()) {
      if (deleted_.contains(item.name())) continue;
      if (item.status == Status::unreadable)
        report_.errors.push_back(item.name() + ": " + item.entry.problem);
      const auto skipped = skipped_.find(item.name());
      const std::string reason = skipped == skipped_.end() ? plan.reason(item) : skipped->second;
      decisions_.insert({item.sequence, {catalog_.info(item), true, reason}});
    }
    report_.decisions.reserve(decisions_.size());
    for (auto& [sequence, decision] : decisions_) report_.decisions.push_back(std::move(decision));
  }

  Catalog& catalog_;
  const Context& context_;
  const PruneOptions& options_;
  ReloadState reload_as_writer_;
  bool is_writer_;
  std::uint64_t reserved_bytes_;
  bool writer_gone_ = false;
  bool has_checked_state_ = false;
  Retention policy_;
  std::set<std::string> verified_;
  std::set<std::string> confirmed_damaged_;
  std::map<std::string, std::string> skipped_;
  std::set<std::string> deleted_;
  FreedBytes freed_;
  std::multimap<std::int64_t, PruneDecision> decisions_;  // By sequence number.
  PruneReport report_;
};

}  // namespace

PruneReport prune(Catalog& catalog, const PruneOptions& options) { return Pruner(catalog, options).run(); }

PruneReport prune_as_writer(Catalog& catalog, const ReloadState& reload_state) {
  return Pruner(catalog, {}, reload_state).run();
}

std::uint64_t make_room(Catalog& catalog, const ReloadState& reload_state, std::uint64_t bytes,
                        bool dry_run) {
  return Pruner(catalog, {.dry_run = dry_run}, reload_state, bytes).run().freed_bytes;
}

}  // namespace ckpt::internal
