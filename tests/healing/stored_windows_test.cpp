#include "healing/support.hpp"
#include "mirror/support.hpp"

namespace {

Batches finish_without_poison(const fs::path& directory, const Options& options = {.every = 10}) {
  return PoisonedTrainer(directory, options, {}).finish();
}

Options mirrored_to(const fs::path& mirror, Retention retention = {}) {
  return rewinding({.every = 10, .retention = std::move(retention), .mirror = mirror});
}

}  // namespace

TEST_CASE("rollback --skip-data does by hand what a rewind does, and --undo takes it back") {
  const TempDir temp;
  const fs::path run = temp / "run";
  PoisonedTrainer(run, {.every = 10}, usual_poison()).finish(250);
  CHECK(run_ckpt({"rollback", run, "130", "--skip-data"}).status == 2);
  const auto before = contents_of(run);
  CHECK_THAT(run_ckpt({"rollback", run, "--before-spike", "--skip-data", "--dry-run"}).out,
             ContainsSubstring("leaves out batches 35 to 65 of epoch 1"));
  CHECK(contents_of(run) == before);

  CHECK(run_ckpt({"rollback", run, "--before-spike", "--skip-data"}).status == 0);
  CHECK(Store(run).find("latest").step == 130);
  if (GENERATE(false, true)) {
    CHECK(Store(run).undo_rollback().latest.step == 250);
    CHECK(finish_without_poison(run).empty());
  } else {
    CHECK(finish_without_poison(run) == usual_window());
  }
}

TEST_CASE("a healthy line that comes back is not rewound for the losses of another branch") {
  const TempDir temp;
  PoisonedTrainer(temp.path, rewinding(), {}).finish(200);
  Store(temp.path).rollback("100");
  PoisonedTrainer(temp.path, {.every = 10}, {110}).finish(GENERATE(120, 195));
  GENERATE(false, true) ? Store(temp.path).undo_rollback() : Store(temp.path).rollback("step-00000200");
  CHECK(run_ckpt({"rollback", temp.path, "--before-spike", "--dry-run"}).status != 0);
  CHECK(finish_without_poison(temp.path, rewinding()).empty());
}

TEST_CASE("a rewind that has been undone is made again with the same window") {
  const TempDir temp;
  PoisonedTrainer(temp.path, rewinding(), usual_poison()).finish(200);
  Store(temp.path).undo_rollback();
  CHECK(PoisonedTrainer(temp.path, rewinding(), usual_poison()).finish() == usual_window());
}

TEST_CASE("the windows of a run that has given up can be taken back") {
  const TempDir temp;
  CHECK_THROWS_WITH(PoisonedTrainer(temp.path, rewinding(), batches_from(144, 900)).finish(),
                    ContainsSubstring("--undo"));
  for (int rewind = 0; rewind < 3; ++rewind) Store(temp.path).undo_rollback();
  REQUIRE(run_ckpt({"rollback", temp.path, "--before-spike"}).status == 0);
  CHECK(Store(temp.path).find("latest").step == 140);
  CHECK(finish_without_poison(temp.path, rewinding()).empty());
}

TEST_CASE("a mirror whose log ends before a rewind does not cause another") {
  const TempDir temp;
  std::string old_log;
  {
    PoisonedTrainer trainer(temp / "run", mirrored_to(temp / "mirror"), usual_poison());
    trainer.resume();
    trainer.step_to(181);
    trainer.manager.wait();
    old_log = read_text(temp / "run/events.jsonl");
    while (!trainer.step().at) REQUIRE(trainer.at.step < 250);
    trainer.step_to(175);
    trainer.manager.close();
  }
  write_text(temp / "mirror/events.jsonl", old_log);
  fs::remove_all(temp / "run");
  CHECK(PoisonedTrainer(temp / "run", mirrored_to(temp / "mirror"), usual_poison()).finish() ==
        usual_window());
}

TEST_CASE("a skipped window shows in log, inspect and report") {
  const TempDir temp;
  const fs::path run = temp / "run";
  PoisonedTrainer(run, rewinding(), usual_poison()).finish();
  const std::string words = "batches 35 to 65 of epoch 1";
  CHECK_THAT(run_ckpt({"log", run, "--last", "1000"}).out,
             ContainsSubstring("rewound") && ContainsSubstring(words));
  CHECK_THAT(run_ckpt({"inspect", run}).out, ContainsSubstring(words + ", after step 135"));
  CHECK(run_ckpt({"inspect", run, "--json"}).json().at("skipped").at(0).at("to").at("batch_index") == 66);
  CHECK(run_ckpt({"inspect", run, "100", "--json"}).json().at("skipped").empty());
  CHECK(run_ckpt({"report", run, "-o", temp / "run.html"}).status == 0);
  CHECK_THAT(read_text(temp / "run.html"), ContainsSubstring("mark skipped") && ContainsSubstring(words));
}

TEST_CASE("only a run with a window needs the feature that an older release refuses") {
  const TempDir temp;
  PoisonedTrainer(temp / "plain", rewinding(), {}).finish();
  PoisonedTrainer(temp / "rewound", rewinding(), usual_poison()).finish();
  for (const char* file : {"state.json", "step-00000400/manifest.json"}) {
    CHECK_THAT(read_text(temp / "plain" / file), !ContainsSubstring("skipped"));
    CHECK(nlohmann::json::parse(read_text(temp / "rewound" / file)).at("features").at(0) == "skipped-data");
  }
}

TEST_CASE("windows outlive a lost state and a lost log") {
  const TempDir temp;
  PoisonedTrainer(temp.path, rewinding(), usual_poison()).finish(300);
  Store(temp.path).rollback("120");
  const bool has_log = GENERATE(true, false);
  fs::remove(temp / "state.json");
  if (!has_log) fs::remove(temp / "events.jsonl");
  CHECK(run_ckpt({"repair", temp.path}).status == 0);
  CHECK(run_ckpt({"inspect", temp.path, "--json"}).json().at("skipped").size() == 1);
  CHECK(finish_without_poison(temp.path) == usual_window());
}

TEST_CASE("a prune after every step never takes the checkpoint that the rewind needs") {
  const TempDir temp;
  PoisonedTrainer trainer(temp.path, rewinding({.every = 5, .retention = {.keep_last = 4}}), usual_poison());
  trainer.resume();
  while (trainer.at.step < 260) {
    trainer.step();
    Store(temp.path).prune();
  }
  CHECK(trainer.left_out() == usual_window());
}

TEST_CASE_METHOD(MirroredRun,
                 "a rewind goes to a checkpoint that only the mirror has, and a new machine follows it") {
  Retention policy;
  policy.keep_local = 1;
  {
    PoisonedTrainer trainer(local, mirrored_to(mirror, policy), usual_poison());
    trainer.resume();
    while (!trainer.step().at) trainer.manager.wait();
    CHECK(trainer.at.step == 130);
    trainer.manager.close();
  }
  CHECK(Store(mirror).find("latest").step == 130);
  CHECK(finish_without_poison(other, mirrored_to(mirror, policy)) == usual_window());
  check_all_whole(mirror);
}

TEST_CASE_METHOD(MirroredRun, "a rewind is made while the mirror is away, and arrives there later") {
  PoisonedTrainer trainer(local, mirrored_to(mirror), usual_poison());
  trainer.resume();
  trainer.step_to(100);
  trainer.manager.wait();
  go_down();
  while (trainer.left_out().empty()) trainer.step();
  come_back();
  trainer.manager.close();
  CHECK(Store(mirror).find("latest").step == 136);
  CHECK(finish_without_poison(other, mirrored_to(mirror)) == usual_window());
}

TEST_CASE_METHOD(MirroredRun, "rollback --skip-data holds when it is made on the mirror") {
  const Options options{.every = 10, .mirror = mirror};
  PoisonedTrainer(local, options, usual_poison()).finish(250);
  const Outcome outcome = run_ckpt({"rollback", mirror, "--before-spike", "--skip-data"});
  CHECK(outcome.err.empty());
  CHECK_THAT(run_ckpt({"inspect", mirror}).out, ContainsSubstring("batches 35 to 65 of epoch 1"));
  CHECK(finish_without_poison(GENERATE(false, true) ? local : other, options) == usual_window());
}

TEST_CASE_METHOD(MirroredRun, "ranks with no shared disk rewind through the mirror") {
  MemoryJob job;
  run_ranks(job, 2, [&](const RankPtr& ranks) {
    PoisonedTrainer trainer(ranks->rank() == 0 ? local : other, RankTrainer::with(ranks, mirrored_to(mirror)),
                            usual_poison());
    expect(trainer.finish(260) == usual_window());
    expect(trainer.damage == 0);
  });
  CHECK(finish_without_poison(temp / "new", mirrored_to(mirror)) == usual_window());
}
