#pragma once

#include "model/training_actions.hpp"

// What an operator does to a run, through Store and import_checkpoint.
namespace model {

inline bool prune(World& world) {
  if (world.model.saved.empty()) return false;
  prune_without_errors(world.directory);
  return true;
}

inline bool change_policy(World& world) {
  Dice& dice = world.dice;
  ckpt::Retention policy{.keep_last = dice.between(1, 3), .best_metric = "score"};
  std::vector<std::string> unset;
  world.note("keep_last=" + std::to_string(*policy.keep_last));
  const auto choose = [&]<typename T>(const std::string& name, std::optional<T>& setting, bool is_set,
                                      int value) {
    if (!is_set) return unset.push_back(name);
    setting = static_cast<T>(value);
    world.note(name + "=" + std::to_string(value));
  };
  const int major_every = dice.between(1, 5);
  const int keep_best = dice.between(0, 2);
  choose("major_every", policy.major_every, major_every > 1, major_every);
  choose("keep_best", policy.keep_best, keep_best > 0, keep_best);
  choose("keep_major", policy.keep_major, dice.one_in(5), 2);
  choose("keep_abandoned_for", policy.keep_abandoned_for, dice.one_in(4), 0);
  choose("max_bytes", policy.max_bytes, dice.one_in(5), 10'000);
  require(world.store().set_policy(policy, unset) == policy, "another policy was stored");
  world.model.policy = policy;
  return true;
}

inline bool pin_or_unpin(World& world) {
  Saved* it = world.pick(&Saved::is_whole);
  if (!it) return false;
  it->pinned = !it->pinned;
  world.note(it->name() + (it->pinned ? " pinned" : " unpinned"));
  const ckpt::CheckpointInfo info = it->pinned ? world.store().pin(it->id) : world.store().unpin(it->id);
  require(info.pinned == it->pinned, "the pin did not change: " + it->name());
  return true;
}

inline bool record_later(World& world) {
  Saved* it = world.pick(&Saved::is_whole);
  if (!it) return false;
  it->score = world.new_score();
  world.note(it->name() + " score " + std::to_string(*it->score));
  world.store().record(it->id, {{"score", *it->score}});
  return true;
}

inline bool verify(World& world) {
  if (!world.pick([](const Saved&) { return true; })) return false;
  const std::vector<ckpt::CheckpointInfo> infos = world.store().verify();
  for (Saved& it : world.model.saved) {
    if (it.gone) continue;
    const auto info = std::ranges::find(infos, it.id, &ckpt::CheckpointInfo::id);
    const bool is_ok = info != infos.end() && info->status == ckpt::Status::ok;
    require(is_ok == it.is_whole(),
            (is_ok ? "verify missed damage: " : "verify made up damage: ") + it.name());
    if (is_ok) it.may_be_on_record = false;
  }
  return true;
}

inline bool roll_back(World& world) {
  stop(world);
  Saved* it = world.pick([](const Saved& other) { return other.is_whole() && !other.weights_only; });
  if (!it) return false;
  world.note("to " + it->name());
  const ckpt::RollbackReport report = world.store().rollback(it->id);
  it->may_be_on_record = false;
  // A rollback that moves no checkpoint is not recorded, and so can't be undone.
  if (report.abandoned.empty() && report.revived.empty()) {
    const std::vector<Saved*> line = world.model.live();
    const auto place = std::ranges::find(line, it);
    require(place != line.end() && std::all_of(line.begin(), place, std::mem_fn(&Saved::lacks_manifest)),
            "the rollback moved nothing");
    return true;
  }
  world.model.undo_heads.push_back(std::exchange(world.model.head, it->serial));
  return true;
}

inline bool undo_rollback(World& world) {
  Model& model = world.model;
  if (model.undo_heads.empty()) return false;
  stop(world);
  const Saved& old_head = *model.find(model.undo_heads.back());
  const auto is_sure = [](const Saved& it) { return it.is_whole() && !it.may_be_on_record; };
  std::string latest;
  try {
    latest = world.store().undo_rollback().latest.id;
  } catch (const ckpt::Error& error) {
    world.note("refused");
    if (error.code() != ckpt::ErrorCode::not_found || is_sure(old_head)) throw;
    return true;
  }
  for (const Saved* it : model.line_to(old_head.serial)) {
    if (it->id == latest) {
      world.note("to " + it->name());
      model.head = it->serial;
      model.undo_heads.pop_back();
      return true;
    }
    require(!is_sure(*it), "undo passed over a whole checkpoint: " + it->name());
  }
  throw std::logic_error("undo went to another line: " + latest);
}

// Imports a checkpoint of another run, which holds either a whole state or weights alone.
inline bool import_from_elsewhere(World& world) {
  stop(world);
  const bool weights_only = world.dice.one_in(2);
  const fs::path source = world.new_folder();
  Job job({.shares_files = world.shares_files, .weights_only = weights_only});
  require(!job.start(source), "a new run was refused");
  Saved it = job.train({{.serial = world.next_serial()}}).at(0);
  it.weights_only = weights_only;
  it.major = world.dice.one_in(4);
  for (const Saved* other : world.model.live()) it.step = std::max(it.step, other->step);
  it.step += world.dice.between(0, 1);
  world.note(weights_only ? "weights alone;" : "a whole state;");
  ckpt::import_checkpoint(store_in(source).open(), world.directory,
                          {.step = it.step, .major = it.major, .log = no_log()});
  // Weights alone can't be resumed, so the checkpoint that could be gets a pin.
  const std::vector<Saved*> line = world.model.live();
  const auto newest = std::ranges::find_if_not(line, &Saved::lacks_bytes);
  if (weights_only && newest != line.end() && (*newest)->must_resume()) (*newest)->pinned = true;
  world.acknowledge({it});
  return true;
}

}  // namespace model
