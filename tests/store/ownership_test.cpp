#include <grp.h>
#include <sys/stat.h>
#include <sys/xattr.h>

#include "support/foreign_files.hpp"
#include "support/process.hpp"
#include "support/rank_trainer.hpp"

namespace {

constexpr uid_t run_owner = 61'001, second_user = 61'002;
constexpr gid_t lab_group = 61'000;

// Returns the owner, group and mode, as in "0:0 644".
std::string access_of(const fs::path& path) {
  struct stat status{};
  REQUIRE(::lstat(path.c_str(), &status) == 0);
  return fmt::format("{}:{} {:o}", status.st_uid, status.st_gid, status.st_mode & ACCESSPERMS);
}

// Runs `action` in a process of that user, whose second group is the lab's.
void as_user(uid_t user, mode_t mask, const std::function<void()>& action) {
  const int status = wait_for(start_child([&] {
    expect(setgroups(1, &lab_group) == 0 && setgid(user) == 0 && setuid(user) == 0);
    umask(mask);
    action();
    return 0;
  }));
  REQUIRE(status == 0);
}

void as_cron(const fs::path& directory, const std::string& commands) {
  const Outcome outcome = run_shell("set -e; umask 077; cd " + shell_word(directory) + "; " + commands);
  INFO(outcome.err);
  REQUIRE(outcome.status == 0);
}

fs::path directory_of(uid_t user, gid_t group, mode_t mode, const TempDir& temp) {
  if (geteuid() != 0) SKIP("needs root");
  const fs::path run = temp / "run";
  fs::create_directory(run);
  if (chown(run.c_str(), user, group) != 0) SKIP("needs more user ids than this container has");
  REQUIRE((chmod(temp.path.c_str(), 0755) == 0 && chmod(run.c_str(), mode) == 0));
  return run;
}

void check_all_belongs_to(uid_t user, const fs::path& run) {
  for (const auto& entry : fs::recursive_directory_iterator(run)) {
    INFO(entry.path());
    CHECK(access_of(entry.path()).starts_with(fmt::format("{}:", user)));
  }
}

// The stored machine readings are in the source tree, which another user may not be able to reach.
void train_quietly(const fs::path& run, std::int64_t from, std::int64_t to) {
  ToyTrainer trainer(run, {.every = 1, .health = {.enabled = false}, .readings_every = 0});
  expect(trainer.resume() == from);
  trainer.train_to(to);
  trainer.manager.close();
  expect(trainer.warnings.text().empty());
}

}  // namespace

TEST_CASE("ownership: a replaced file keeps its mode") {
  const TempDir temp;
  train(temp.path, 1, {});
  REQUIRE(chmod((temp / "state.json").c_str(), 0664) == 0);
  REQUIRE(chmod((temp / "ckpt.toml").c_str(), 0440) == 0);
  as_cron(temp.path, "ckpt pin . 1; ckpt policy . --keep-last 3");
  CHECK(access_of(temp / "state.json").ends_with(" 664"));
  CHECK(access_of(temp / "ckpt.toml").ends_with(" 440"));
}

TEST_CASE("ownership: a replaced file keeps its access list") {
  const TempDir temp;
  train(temp.path, 1, {});
  const fs::path state = temp / "state.json";
  // Version 2, then a tag, permissions and an id each for the owner, one more user, the group, the mask and
  // others.
  constexpr std::uint32_t no_id = 0xFFFFFFFF;
  constexpr std::array<std::uint32_t, 11> list{2,     0x60001, no_id, 0x40002, second_user, 0x4,
                                               no_id, 0x40010, no_id, 0x20,    no_id};
  constexpr const char* name = "system.posix_acl_access";
  if (setxattr(state.c_str(), name, list.data(), sizeof(list), 0) != 0) SKIP("needs access lists");
  Store(temp.path).pin("1");
  std::array<std::uint32_t, 11> kept{};
  CHECK(getxattr(state.c_str(), name, kept.data(), sizeof(kept)) > 0);
  CHECK(kept == list);
}

TEST_CASE("ownership: nothing that root does in a user's run locks the user out") {
  const TempDir temp;
  const fs::path run = directory_of(run_owner, run_owner, 0755, temp);
  as_user(run_owner, 022, [&] { train_quietly(run, 0, 4); });
  REQUIRE(chown((run / "state.json").c_str(), run_owner, lab_group) == 0);
  for (const char* name : {".store.lock", ".writer.lock", "events.jsonl", "ckpt.toml"})
    fs::remove(run / name);
  as_cron(temp.path,
          "ckpt pin run 1; ckpt record run 1 score=2; ckpt policy run --keep-major 9; ckpt prune run "
          "--keep-last 2;"
          "ckpt rollback run 3; ckpt import run/step-00000003 run --step 5");
  CHECK(access_of(run / "state.json") == fmt::format("{}:{} 644", run_owner, lab_group));
  check_all_belongs_to(run_owner, run);
  as_user(run_owner, 022, [&] {
    train_quietly(run, 5, 7);
    expect(Store(run).find("1").metadata->metrics.at("score") == 2);
    expect(Store(run).prune({.overrides = {.keep_last = 1}}).errors.empty());
  });
}

TEST_CASE("ownership: root's files in a group's directory are open to that group") {
  const TempDir temp;
  const fs::path run = directory_of(0, lab_group, 0770, temp);
  as_cron(temp.path, "ckpt policy run --keep-major 9");
  as_user(run_owner, 022, [&] { train_quietly(run, 0, 2); });
  CHECK(access_of(run / "ckpt.toml") == fmt::format("0:{} 660", lab_group));
}

TEST_CASE("ownership: root's rollback in another tool's folder stays the user's") {
  const TempDir temp;
  const fs::path run = directory_of(run_owner, run_owner, 0755, temp);
  as_user(run_owner, 022, [&] {
    for (const int step : {1, 2}) write_text(run / fmt::format("checkpoint_step{}.pt", step), pt_file(step));
  });
  as_cron(temp.path, "ckpt rollback run 1");
  check_all_belongs_to(run_owner, run);
  as_user(run_owner, 022, [&] { expect(Store(run).undo_rollback().latest.step == 2); });
}

TEST_CASE("ownership: root's own runs, exports and reports are not given to the owner of the directory") {
  const TempDir temp;
  const fs::path home = directory_of(run_owner, run_owner, 0755, temp);
  train(home / "runs/of_root", 1, {});
  as_cron(home,
          "ckpt export runs/of_root -o a.pt; ckpt export runs/of_root -o new/a.pt;"
          "ckpt report runs/of_root -o a.html");
  check_all_belongs_to(0, home);
}

TEST_CASE("ownership: a second user keeps the group's access, and is told once that events are not logged") {
  const TempDir temp;
  const fs::path run = directory_of(run_owner, lab_group, 0775, temp);
  as_user(run_owner, 027, [&] { train_quietly(run, 0, 1); });
  REQUIRE(run_shell("chgrp -R " + std::to_string(lab_group) + " " + shell_word(run)).status == 0);
  as_user(second_user, 077, [&] {
    ToyTrainer trainer(run, {.every = 1, .health = {.enabled = false}, .readings_every = 0});
    trainer.resume();
    trainer.train_to(4);
    trainer.manager.close();
    const std::string warnings = trainer.warnings.text();
    expect(warnings.find("events.jsonl: Permission denied") != std::string::npos);
    expect(std::ranges::count(warnings, '\n') == 1);
  });
  CHECK(access_of(run / "state.json") == fmt::format("{}:{} 640", second_user, lab_group));
  CHECK(resumed_step(run) == 4);
}
