#pragma once

#include <atomic>
#include <csignal>
#include <future>

#include "model/world.hpp"
#include "support/process.hpp"

// What trainers do to a run. Like every action, each returns false if it had nothing to act on.
namespace model {

inline JobSettings random_settings(World& world) {
  Dice& dice = world.dice;
  JobSettings settings{.ranks = dice.between(1, 3),
                       .every = dice.between(1, 3),
                       .async = !dice.one_in(4),
                       .shares_files = world.shares_files,
                       .rank_0_records_alone = dice.one_in(2)};
  settings.overlap = settings.async && dice.one_in(2);
  world.note("ranks=" + std::to_string(settings.ranks) + " every=" + std::to_string(settings.every) +
             (settings.async ? "" : " sync") + (settings.overlap ? " overlap" : "") +
             (settings.rank_0_records_alone ? " rank-0-records;" : ";"));
  return settings;
}

inline std::vector<StepPlan> random_steps(World& world) {
  Dice& dice = world.dice;
  std::vector<StepPlan> plans(static_cast<std::size_t>(dice.between(1, 4)));
  for (StepPlan& plan : plans) {
    plan = {.serial = world.next_serial(), .save = dice.one_in(2), .major = dice.one_in(2)};
    if (dice.one_in(2)) plan.score = world.new_score();
    plan.records_score = dice.one_in(2);
  }
  return plans;
}

// The job either closes, or is dropped with its last steps unsaved.
inline bool stop(World& world) {
  if (!world.job) return false;
  const bool closes = world.dice.one_in(2);
  world.note(closes ? "job closed;" : "job dropped;");
  if (closes) world.acknowledge(world.job->close());
  world.job.reset();
  world.check();
  return true;
}

// A resume may refuse if there is nothing that it must take, or if something newer stands in the way: weights
// that don't fit the trainer, or files that may still be arriving.
inline bool may_refuse(Model& model) {
  for (const Saved* it : model.live()) {
    if (it->must_resume()) return false;
    if (it->weights_only || it->lacks_bytes()) return true;
  }
  return std::ranges::any_of(model.saved, [](const Saved& it) { return !it.gone; });
}

inline bool resume(World& world) {
  stop(world);
  auto job = std::make_unique<Job>(random_settings(world));
  if (const auto refusal = job->start(world.directory)) {
    world.note("refused;");
    require(may_refuse(world.model), "resume refused: " + *refusal);
    return true;
  }
  world.check_resumed(*job, &Saved::must_resume);
  require(job->serial() != 0 || !world.pick([](const Saved& it) { return !it.lacks_manifest(); }),
          "started from step 0 beside checkpoints");
  world.job = std::move(job);
  return true;
}

inline void prune_without_errors(const fs::path& directory) {
  for (const std::string& error : store_in(directory).prune().errors)
    require(false, "prune failed: " + error);
}

inline bool train(World& world) {
  if (!world.job) resume(world);
  if (!world.job) return false;
  world.acknowledge(world.job->train(random_steps(world)));
  return true;
}

inline bool train_beside_a_pruner(World& world) {
  if (!world.job) resume(world);
  if (!world.job) return false;
  std::packaged_task prune_until([&](const std::stop_token& end) {
    while (!end.stop_requested()) {
      prune_without_errors(world.directory);
      std::this_thread::sleep_for(std::chrono::milliseconds(2));
    }
  });
  std::future<void> outcome = prune_until.get_future();
  std::jthread pruner(std::move(prune_until));
  const std::vector<Saved> saved = world.job->train(random_steps(world));
  pruner.request_stop();
  outcome.get();
  world.acknowledge(saved);
  return true;
}

// A job in a child process is killed in the middle of its saves. Those that it has committed count from then
// on.
inline bool crash(World& world) {
  stop(world);
  JobSettings settings = random_settings(world);
  const std::vector<StepPlan> plans = random_steps(world);
  const int points = world.dice.between(1, 4 * settings.ranks);
  const int status = wait_for(start_child([&] {
    alarm(120);
    std::atomic<int> points_left = -1;
    settings.on_progress = [&] {
      if (--points_left == 0) raise(SIGKILL);
    };
    Job job(settings);
    if (!job.start(world.directory)) {
      points_left = points;
      job.train(plans);
    }
    return raise(SIGKILL);
  }));
  require(status == 128 + SIGKILL,
          "the job failed before it was killed, with status " + std::to_string(status));

  const std::vector<ckpt::CheckpointInfo> infos = world.store().list(true);
  std::vector<Saved> committed;
  for (const StepPlan& plan : plans) {
    const ckpt::CheckpointInfo* info = World::with_serial(infos, plan.serial);
    if (!info) continue;
    committed.push_back({.serial = plan.serial, .step = info->step, .ranks = settings.ranks});
    if (info->metadata->metrics.contains("score")) committed.back().score = plan.score;
  }
  world.acknowledge(committed);
  return true;
}

}  // namespace model
