// Drives a mirrored run through random histories, with machines that are lost and a mirror that goes away.
// The model and the jobs are those of histories_test.cpp.

#include "model/histories.hpp"
#include "model/operator_actions.hpp"

namespace model::mirrored {
namespace {

// World::directory is the disk of the current machine, or of its first host.
struct MirrorWorld : World {
  MirrorWorld(std::uint64_t seed, std::string& trace) : World(seed, trace) {
    fs::create_directory(mount);
    Job first({.mirror = mirror});
    require(!first.start(directory), "a new run was refused");
    first.close();
  }

  bool is_up() const { return fs::exists(mount); }
  fs::path mirror_now() const { return is_up() ? mirror : absent / "mirror"; }
  bool has_disk() const { return fs::exists(directory / "state.json"); }

  std::vector<ckpt::CheckpointInfo> list_both() const {
    std::vector<ckpt::CheckpointInfo> infos =
        has_disk() ? store().list(true) : std::vector<ckpt::CheckpointInfo>();
    for (ckpt::CheckpointInfo& it : store_in(mirror_now()).list(true)) infos.push_back(std::move(it));
    std::erase_if(infos, [](const auto& it) { return it.status == ckpt::Status::incomplete; });
    return infos;
  }

  void acknowledge(std::vector<Saved> checkpoints) override {
    const auto infos = list_both();
    for (Saved& it : checkpoints) {
      if (const ckpt::CheckpointInfo* info = with_serial(infos, it.serial)) {
        it.id = info->id;
        it.major |= info->metadata->kind == ckpt::Kind::major;
      }
      note("saved " + it.name() + (it.major ? " major" : "") + " as " + it.id + ";");
      model.add(std::move(it));
    }
  }

  bool is_in(const fs::path& place, const Saved& it) const {
    return !it.id.empty() && fs::exists(place / it.id / "manifest.json");
  }

  // No uploader runs between two actions, so the two places hold still.
  void check() override {
    const bool has_caught_up = std::exchange(has_just_caught_up, false);
    for (Saved& it : model.saved) {
      if (it.gone) continue;
      const bool is_mirrored = is_in(mirror_now(), it);
      const std::string promise = model.promise_for(it);
      require(is_mirrored || is_in(directory, it) || promise.empty(),
              "lost, though " + promise + ": " + it.name());
      require(is_mirrored || !has_caught_up || promise.empty(),
              "not mirrored, though " + promise + ": " + it.name());
      if (is_mirrored && !std::exchange(it.was_read, true)) check_bits(it, mirror_now());
      it.gone = !is_mirrored && !is_in(directory, it);
    }
    for (const ckpt::CheckpointInfo& it : store_in(mirror_now()).list(true)) {
      require(!it.copied_in, "the mirror does not know the writer of " + it.id);
      require(it.status == ckpt::Status::ok || (it.status == ckpt::Status::incomplete && !is_settled),
              it.id + " is left in the mirror: " + it.problem);
    }
  }

  fs::path mount = new_folder(), absent = new_folder(), mirror = mount / "mirror";
  fs::path second_disk = new_folder();
  bool is_settled = true;          // The mirror has all that the disk has.
  bool has_local_changes = false;  // An operator has changed something on the disk that the mirror lacks.
  bool has_remote_rollback = false;
  bool has_remote_changes = false;
  bool has_just_caught_up = false;
};

JobSettings mirrored_settings(MirrorWorld& world) {
  JobSettings settings = random_settings(world);
  settings.mirror = world.mirror;
  settings.mirror_timeout_seconds = world.is_up() ? 60 : 0;
  if (settings.ranks > 1 && world.is_up() && world.dice.one_in(2)) settings.second_disk = world.second_disk;
  world.note(settings.second_disk.empty() ? "one disk;" : "separate disks;");
  return settings;
}

bool has_newest_on_disk(MirrorWorld& world) {
  const std::vector<Saved*> line = world.model.live();
  return !line.empty() && world.is_in(world.directory, *line.front()) && !world.has_remote_rollback;
}

bool train(MirrorWorld& world) {
  if (!world.is_up() &&
      (world.has_remote_rollback || (!has_newest_on_disk(world) && !world.store().list().empty())))
    return false;
  Job job(mirrored_settings(world));
  if (const auto refusal = job.start(world.directory)) {
    require(!world.is_up() && !has_newest_on_disk(world), "resume refused: " + *refusal);
    return true;
  }
  world.check_resumed(job, &Saved::must_resume);
  std::vector<Saved> saved = job.train(random_steps(world));
  for (Saved& it : job.close()) saved.push_back(std::move(it));
  world.acknowledge(saved);
  world.is_settled = world.has_just_caught_up = world.is_up();
  world.has_local_changes &= !world.is_up();
  world.has_remote_changes &= !world.is_up();
  world.has_remote_rollback = false;
  return true;
}

// The job is killed a moment after its last save, somewhere in its uploads.
bool crash(MirrorWorld& world) {
  if (!world.is_up()) return false;
  JobSettings settings = mirrored_settings(world);
  const std::vector<StepPlan> plans = random_steps(world);
  const std::chrono::microseconds delay(world.dice.between(0, 20'000));
  const int status = wait_for(start_child([&] {
    Job job(settings);
    require(!job.start(world.directory), "resume refused");
    job.train(plans);
    std::this_thread::sleep_for(delay);
    return raise(SIGKILL);
  }));
  require(status == 128 + SIGKILL, "the job failed before it was killed");
  const auto infos = world.list_both();
  for (const StepPlan& plan : plans) {
    const ckpt::CheckpointInfo* info = World::with_serial(infos, plan.serial);
    if (info)
      world.acknowledge(
          {{.serial = plan.serial, .step = info->step, .ranks = settings.ranks, .score = plan.score}});
  }
  world.is_settled = world.has_local_changes = world.has_remote_changes = world.has_remote_rollback = false;
  return true;
}

bool sync(MirrorWorld& world) {
  if (!world.is_up() || !world.has_disk() || world.has_remote_rollback) return false;
  const Outcome outcome = run_ckpt({"sync", world.directory, world.mirror});
  require(outcome.status == 0, "sync failed: " + outcome.err);
  world.is_settled = world.has_just_caught_up = true;
  world.has_local_changes = world.has_remote_changes = false;
  return true;
}

// What had not arrived goes with the disk, a score that was recorded late among it.
bool lose_the_machine(MirrorWorld& world) {
  if (world.has_local_changes) return false;
  fs::remove_all(world.dice.one_in(2) ? world.second_disk : world.directory / ".parts");
  world.directory = world.new_folder();
  fs::create_directory(world.directory);
  const auto infos = world.list_both();
  for (Saved& it : world.model.saved) {
    const ckpt::CheckpointInfo* info = World::with_serial(infos, it.serial);
    it.gone |= !info;
    if (info && !info->metadata->metrics.contains("score")) it.score.reset();
  }
  return true;
}

bool switch_the_link(MirrorWorld& world) {
  world.is_up() ? fs::rename(world.mount, world.absent) : fs::rename(world.absent, world.mount);
  world.note(world.is_up() ? "up" : "down");
  return true;
}

// Returns the disk or the mirror, whichever can be used, for an operator's command on `it`.
std::optional<ckpt::Store> place_for(MirrorWorld& world, const Saved* it) {
  // Changes on both sides have no order that the model could know.
  if (world.is_up() && world.is_settled && !world.has_local_changes && world.dice.one_in(2)) {
    world.note("on the mirror;");
    world.has_remote_changes = true;
    return !it || world.is_in(world.mirror, *it) ? std::optional(store_in(world.mirror)) : std::nullopt;
  }
  if (!world.has_disk() || world.has_remote_changes || (!world.is_up() && it) ||
      (it && !world.is_settled && !world.is_in(world.directory, *it)))
    return std::nullopt;
  world.note("on the disk;");
  world.has_local_changes = true;
  return world.store();
}

bool pin(MirrorWorld& world) {
  Saved* it = world.pick(&Saved::is_whole);
  auto store = it ? place_for(world, it) : std::nullopt;
  if (!store) return false;
  it->pinned = !it->pinned;
  world.note(it->name() + (it->pinned ? " pinned" : " unpinned"));
  it->pinned ? store->pin(it->id) : store->unpin(it->id);
  return true;
}

bool roll_back(MirrorWorld& world) {
  const std::vector<Saved*> line = world.model.live();
  Saved* it = world.pick([&](const Saved& other) { return line.empty() || &other != line.front(); });
  auto store = it ? place_for(world, it) : std::nullopt;
  if (!store) return false;
  world.note("to " + it->name());
  store->rollback(it->id);
  world.has_remote_rollback |= store->directory() == world.mirror;
  world.model.undo_heads.push_back(std::exchange(world.model.head, it->serial));
  return true;
}

bool undo(MirrorWorld& world) {
  Model& model = world.model;
  const Saved* head = model.undo_heads.empty() ? nullptr : model.find(model.undo_heads.back());
  auto store = head && !head->gone ? place_for(world, head) : std::nullopt;
  if (!store) return false;
  require(store->undo_rollback().latest.id == head->id, "undo did not go back to " + head->name());
  world.has_remote_rollback |= store->directory() == world.mirror;
  model.head = head->serial;
  model.undo_heads.pop_back();
  return true;
}

bool set_policy(MirrorWorld& world) {
  auto store = place_for(world, nullptr);
  if (!store) return false;
  Dice& dice = world.dice;
  // Only rules that keep less are changed later, because the other side goes by the old ones for a while.
  ckpt::Retention& policy = world.model.policy;
  if (!policy.keep_last)
    policy = {.major_every = dice.between(2, 5), .keep_best = dice.between(0, 2), .best_metric = "score"};
  policy.keep_last = dice.between(1, 3);
  policy.keep_local = dice.between(0, 2);
  world.note("keep_last=" + std::to_string(*policy.keep_last) +
             " keep_local=" + std::to_string(*policy.keep_local));
  store->set_policy(policy);
  return true;
}

bool prune(MirrorWorld& world) {
  if (world.has_disk()) prune_without_errors(world.directory);
  if (world.is_up() && !world.has_local_changes) prune_without_errors(world.mirror);
  return true;
}

// A resume has to replace the file.
bool damage_and_resume(MirrorWorld& world) {
  if (!world.is_up() || !world.is_settled || !has_newest_on_disk(world)) return false;
  const fs::path index = world.directory / world.model.live().front()->id / "rank-00000.index";
  flip_bit(index, world.dice.below(fs::file_size(index)));
  return train(world);
}

constexpr std::array<Action<MirrorWorld>, 11> mirror_actions{{{"train", 8, train},
                                                              {"crash", 3, crash},
                                                              {"sync", 2, sync},
                                                              {"lose the machine", 3, lose_the_machine},
                                                              {"the link", 3, switch_the_link},
                                                              {"pin", 3, pin},
                                                              {"roll back", 3, roll_back},
                                                              {"undo", 3, undo},
                                                              {"policy", 2, set_policy},
                                                              {"prune", 4, prune},
                                                              {"damage", 4, damage_and_resume}}};

void run_history(History<MirrorWorld>& history, int length) {
  while (!history.act("policy", set_policy)) {
  }
  history.act("train", train);
  for (int i = 0; i < length; ++i) history.act_at_random(mirror_actions);
  if (!history.world.is_up()) history.act("the link", switch_the_link);
  history.act("train", train);
  history.world.read_all_again();
  history.act("lose the machine", lose_the_machine);
  history.act("train", train);
}

TEST_CASE("random histories of a mirrored run lose nothing that was promised") {
  run_histories<MirrorWorld>(1, 2, 30, mirror_actions, run_history);
}

TEST_CASE("long random histories of a mirrored run lose nothing that was promised", "[slow][exhaustive]") {
  run_histories<MirrorWorld>(1001, 1008, 60, mirror_actions, run_history);
}

}  // namespace
}  // namespace model::mirrored
