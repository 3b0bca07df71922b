#include "mirror/support.hpp"

namespace mirror_sync {
namespace {

TEST_CASE_METHOD(MirroredRun, "sync mirrors a run beside a trainer that has no mirror, and brings it back") {
  ToyTrainer trainer(local, {.every = 1, .retention = {.keep_last = 2, .major_every = 3, .keep_major = 1}});
  trainer.resume();
  trainer.train_to(2);
  trainer.manager.wait();
  CHECK(run_ckpt({"sync", local, mirror}).out == "copied 2 checkpoints\n");
  CHECK(run_ckpt({"sync", local, mirror}).out == "copied 0 checkpoints\n");
  trainer.train_to(10);
  trainer.manager.close();
  CHECK(live_steps(local) == Steps{3, 6, 9, 10});
  Store(mirror).pin("1");
  CHECK(run_ckpt({"sync", "--quiet", local, mirror}).out.empty());
  CHECK(live_steps(mirror) == Steps{1, 9, 10});
  Store(local).prune();
  CHECK(live_steps(local) == Steps{9, 10});

  CHECK(run_ckpt({"sync", mirror, other, "--json"}).json()["copied"].size() == 3);
  CHECK(Store(other).find("1").pinned);
  CHECK(resumed_step(other) == 10);
  check_all_whole(other);
}

TEST_CASE_METHOD(MirroredRun, "sync never takes the mirror from a trainer for nothing") {
  train(local, 2, options());
  train(local, 3, {.every = 1});
  ToyTrainer trainer(other, options());
  CHECK(trainer.resume() == 2);
  trainer.train_to(3);
  wait_for_steps(mirror, {1, 2, 3});
  CHECK_THAT(run_ckpt({"sync", local, mirror}).err, ContainsSubstring("have diverged"));
  CHECK(run_ckpt({"sync", other, mirror}).status == 4);
  CHECK(run_ckpt({"sync", mirror, other}).status == 4);

  const fs::path laptop = temp / "laptop";
  sync_directories(mirror, laptop);
  CHECK(sync_directories(laptop, mirror).copied.empty());
  trainer.train_to(4);
  trainer.manager.close();
  CHECK(trainer.warnings.text().empty());
  CHECK_THAT(run_ckpt({"sync", laptop, mirror}).err, ContainsSubstring("older copy"));
  CHECK(live_steps(mirror) == Steps{1, 2, 3, 4});
}

TEST_CASE_METHOD(MirroredRun,
                 "a second copy by sync leaves the run's own mirror on record, and evicts nothing") {
  train(local, 3, options());
  Store(local).set_policy({.keep_local = 1});
  const std::string record = read_text(local / "mirror.json");
  sync_directories(local, other);
  Store(local).pin("2");
  sync_directories(local, other);
  CHECK(read_text(local / "mirror.json") == record);
  CHECK(live_steps(local) == Steps{1, 2, 3});
  CHECK(Store(other).find("2").pinned);
}

TEST_CASE_METHOD(MirroredRun, "a second copy never changes the run's policy or pins") {
  train(local, 2, options({.keep_last = 2}));
  Store(local).pin("1");
  sync_directories(local, other);
  Store(local).set_policy({}, {"keep_last"});
  Store(local).unpin("1");
  Store(other).set_policy({.keep_major = 1});
  sync_directories(local, other);
  CHECK(Store(local).policy() == Retention{});
  CHECK(!Store(local).find("1").pinned);
  CHECK(Store(other).policy() == Retention{.keep_major = 1});
}

TEST_CASE_METHOD(MirroredRun,
                 "sync sends the older majors of a disk that was moved, or says why it does not") {
  train(local, 1, options({.major_every = 1}));
  go_down();
  train(local, 3, options({.major_every = 1}, 0));
  come_back();
  // Only the newest arrives before the machine is lost.
  const std::string second = Store(local).find("2").id;
  fs::rename(local / second, temp / second);
  sync_directories(local, mirror);
  fs::rename(temp / second, local / second);
  const fs::path rescued = temp / "rescued";
  fs::rename(local, rescued);
  Store(rescued).pin("3");
  if (GENERATE(true, false)) {
    CHECK(step_on_new_machine({.major_every = 1}) == 3);
    CHECK(run_ckpt({"sync", rescued, mirror}).status == 4);
    sync_directories(mirror, rescued);
  }
  CHECK(sync_directories(rescued, mirror).copied == std::vector{second});
  CHECK(Store(mirror).find("3").pinned);
}

TEST_CASE_METHOD(MirroredRun, "sync from a copy sends its pins and policy, and leaves the owner alone") {
  ToyTrainer trainer(local, options());
  trainer.resume();
  trainer.train_to(2);
  wait_for_steps(mirror, {1, 2});
  sync_directories(mirror, other);
  Store(other).pin("1");
  Store(other).set_policy({.keep_last = 1});
  sync_directories(other, mirror);
  trainer.train_to(4);
  trainer.manager.close();
  CHECK(trainer.warnings.text().empty());
  CHECK(live_steps(mirror) == Steps{1, 4});
  sync_directories(mirror, other);
  CHECK_THAT(run_ckpt({"log", other}).out, ContainsSubstring("finished"));
}

TEST_CASE_METHOD(MirroredRun, "sync never writes into a folder of another origin") {
  train(local, 2, {.every = 1});
  train(other, 1, {.every = 1});
  sync_directories(local, mirror);
  fs::remove_all(mirror / "step-00000001");
  copy_tree(other / "step-00000001", mirror / "step-00000001");
  if (GENERATE(true, false)) fs::remove(mirror / "step-00000001/manifest.json");
  const auto before = files_below(mirror / "step-00000001");
  const Outcome outcome = run_ckpt({"sync", local, mirror});
  CHECK(outcome.status == 1);
  CHECK_THAT(outcome.err, ContainsSubstring("another checkpoint of that name"));
  CHECK(files_below(mirror / "step-00000001") == before);
}

TEST_CASE_METHOD(MirroredRun, "a sync that is interrupted at any moment goes on, either way") {
  train(local, 2, {.every = 1});
  for (const auto& [from, to] : {std::pair(local, mirror), {mirror, other}}) {
    int interruptions = 0;
    for (bool is_done = false; !is_done; ++interruptions) {
      int ticks_left = interruptions;
      try {
        sync_run({from}, {to}, [&](std::uint64_t done, std::uint64_t total) {
          REQUIRE(done <= total);
          if (ticks_left-- == 0) throw std::runtime_error("interrupted");
        });
        is_done = true;
      } catch (const std::runtime_error& error) {
        REQUIRE(std::string(error.what()) == "interrupted");
      }
    }
    CHECK(interruptions > 3);
    CHECK(steps_of(Store(to).list(true)) == Steps{1, 2});
    check_all_whole(to);
  }
}

TEST_CASE_METHOD(MirroredRun, "a prune of the mirror reads the one checkpoint that it would leave") {
  train(local, 3, options());
  damage_data(Store(mirror).find("3").path);
  Warnings warnings;
  const auto before = files_below(mirror);
  CHECK(Store(mirror).prune({{.keep_last = 1}, true}).freed_bytes > 0);
  CHECK(files_below(mirror) == before);
  Store(mirror, warnings.logger()).prune({{.keep_last = 1}});
  CHECK_THAT(warnings.text(), ContainsSubstring("is damaged in"));
  CHECK(live_steps(mirror) == Steps{2, 3});
}

TEST_CASE_METHOD(MirroredRun, "damage that verify finds in the mirror is mended by the next sync") {
  train(local, 2, options());
  damage_data(Store(mirror).find("1").path);
  CHECK(run_ckpt({"verify", mirror}).status == 3);
  CHECK(sync_directories(local, mirror).copied.size() == 1);
  CHECK(Store(local).find("1").status == Status::ok);
  CHECK(Store(mirror).find("1").status == Status::ok);
  check_all_whole(mirror);
}

}  // namespace
}  // namespace mirror_sync
