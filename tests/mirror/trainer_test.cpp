#include "mirror/support.hpp"
#include "save/save_once.hpp"

namespace mirrored_trainer {
namespace {

TEST_CASE_METHOD(MirroredRun, "a mirrored run resumes on a new machine, and goes on in the same mirror") {
  const Retention policy{.keep_last = 2, .major_every = 3};
  {
    ToyTrainer trainer(local, options(policy));
    trainer.resume();
    trainer.train_to(8);
    trainer.manager.record(trainer.at, {{"score", 0.5}});
    trainer.manager.close();
    CHECK(trainer.warnings.text().empty());
  }
  CHECK(live_steps(mirror) == Steps{3, 6, 7, 8});
  CHECK(std::ranges::all_of(Store(local).list(), &CheckpointInfo::mirrored));
  CHECK(Store(mirror).find("8").metadata->metrics.at("score") == 0.5);
  CHECK(Store(mirror).status().finished);
  fs::remove_all(local);

  ToyTrainer trainer(local, options(policy));
  CHECK(trainer.resume() == 8);
  CHECK(trainer.is_intact());
  CHECK(live_steps(local) == Steps{8});
  trainer.train_to(10);
  trainer.manager.close();
  CHECK(trainer.warnings.text().empty());
  CHECK(live_steps(mirror) == Steps{3, 6, 9, 10});
  check_all_whole(mirror);
  CHECK_THAT(run_ckpt({"log", mirror}).out,
             ContainsSubstring("step-00000001") && ContainsSubstring("resumed"));
  CHECK_THAT(run_ckpt({"list", local}).out,
             ContainsSubstring("ok, mirrored") && ContainsSubstring("2 more only there"));
}

TEST_CASE_METHOD(MirroredRun, "a copy of a mirror is a run, with the changes that were made on the mirror") {
  train(local, 4, options());
  Store(mirror).pin("1");
  Store(mirror).rollback("3");
  Store(mirror).set_policy({.keep_last = 1});
  copy_tree(mirror, other);
  CHECK(resumed_step(other) == 3);
  Store(other).prune();
  CHECK(live_steps(other) == Steps{1, 3});
  CHECK(live_steps(mirror) == Steps{1, 2, 3});
}

TEST_CASE_METHOD(MirroredRun, "a copy of a run serves as its mirror") {
  train(local, 2, {.every = 1});
  copy_tree(local, mirror);
  Store(local).pin("1");
  train(other, 3, options());
  Store(mirror).pin("2");
  train(local, 4, options({.keep_last = 1}));
  CHECK(live_steps(mirror) == Steps{1, 2, 4});
}

TEST_CASE_METHOD(MirroredRun, "an outage is a warning and a backlog, which no prune takes a major from") {
  const Retention policy{.keep_last = 1, .major_every = 2, .keep_major = 1};
  train(local, 1, options(policy));
  go_down();
  {
    ToyTrainer trainer(local, options(policy, 0.1));
    CHECK(trainer.resume() == 1);
    trainer.train_to(7);
    trainer.manager.close();
    CHECK_THAT(trainer.warnings.text(), ContainsSubstring("is a mount absent?") &&
                                            ContainsSubstring("step-00000007") &&
                                            ContainsSubstring("have not reached"));
    CHECK(std::ranges::count(trainer.warnings.text(), '\n') == 2);
  }
  CHECK(!fs::exists(temp / "mount"));
  Store(local).prune({{.max_bytes = 1}});
  CHECK(live_steps(local) == Steps{2, 4, 6, 7});
  CHECK_THAT(run_ckpt({"prune", local}).out, ContainsSubstring("has yet to reach the mirror"));

  Store(local).set_policy({}, {"keep_major"});
  ToyTrainer trainer(local, options(policy));
  trainer.resume();
  come_back();
  trainer.manager.close();
  CHECK(live_steps(mirror) == Steps{2, 4, 6, 7});
}

TEST_CASE_METHOD(MirroredRun, "an empty disk never starts from zero while its mirror can't be read") {
  train(local, 2, options());
  go_down();
  ToyTrainer trainer(other, options());
  CHECK_THAT(error_from(ErrorCode::io, [&] { trainer.resume(); }),
             ContainsSubstring("does not start from zero"));
  error_from(ErrorCode::io, [&] { trainer.manager.stored_config(); });
  come_back();
  CHECK(trainer.resume() == 2);
}

TEST_CASE_METHOD(MirroredRun,
                 "a new machine reads the config from the mirror, and must resume before it saves") {
  Options with_config = options();
  with_config.config = Map{{"width", 3}};
  train(local, 2, with_config);
  const auto before = files_below(mirror);
  ToyTrainer trainer(other, options());
  CHECK(trainer.manager.stored_config() == with_config.config);
  CHECK_THAT(error_from(ErrorCode::invalid_state, [&] { trainer.train_to(1); }),
             ContainsSubstring("or its mirror has checkpoints"));
  CHECK(files_below(mirror) == before);
}

TEST_CASE_METHOD(MirroredRun,
                 "a disk that is behind follows the mirror, and keeps what was changed on either side") {
  train(local, 2, options());
  train(other, 4, options());
  Store(local).pin("1");
  Store(local).set_policy({.keep_last = 1});
  Store(other).pin("3");
  Store(other).set_policy({.keep_emergency = 7});
  sync_directories(other, mirror);
  train(local, 6, options());
  CHECK(live_steps(mirror) == Steps{1, 3, 6});
  CHECK(Store(local).policy() == Retention{.keep_last = 1, .keep_emergency = 7});
  CHECK(Store(mirror).policy() == Store(local).policy());
}

TEST_CASE_METHOD(MirroredRun, "a stale disk that started during an outage changes nothing in the mirror") {
  train(local, 2, options());
  if (GENERATE(true, false)) {
    train(other, 5, options());
  } else {  // The disk is an old snapshot of the one that went on.
    copy_tree(local, other);
    train(local, 5, options());
    fs::remove_all(local);
    fs::rename(other, local);
  }
  const auto before = files_below(mirror);
  go_down();
  {
    ToyTrainer trainer(local, options({.keep_last = 1}));
    CHECK(trainer.resume() == 2);
    trainer.train_to(GENERATE(2, 3));
    trainer.manager.wait();
    come_back();
    trainer.train_to(7);
    trainer.manager.close();
    CHECK_THAT(trainer.warnings.text(), ContainsSubstring("saves only to its own disk"));
  }
  CHECK(live_steps(local) == Steps{7});
  ToyTrainer trainer(local, options());
  CHECK_THAT(error_from(ErrorCode::invalid_state, [&] { trainer.resume(); }),
             ContainsSubstring("have diverged"));
  CHECK(files_below(mirror) == before);
}

TEST_CASE_METHOD(MirroredRun, "another run's mirror is refused, and so is the run's own directory") {
  train(local, 2, options());
  train(other, 1, {.every = 1});
  const auto before = files_below(mirror);
  {
    ToyTrainer trainer(other, options());
    CHECK_THAT(error_from(ErrorCode::invalid_state, [&] { trainer.resume(); }),
               ContainsSubstring("another run"));
  }
  error_from(ErrorCode::invalid_state, [&] { sync_directories(other, mirror); });
  error_from(ErrorCode::invalid_state, [&] { sync_directories(mirror, other); });
  error_from(ErrorCode::invalid_argument, [&] { ToyTrainer(mirror, options()); });
  CHECK(files_below(mirror) == before);
  CHECK(!fs::exists(other / "mirror.json"));
  CHECK_THAT(error_from(ErrorCode::invalid_argument, [] { Manager("s3:/lab/gpt"); }),
             ContainsSubstring("mirror=\"s3://lab/gpt\""));
}

TEST_CASE_METHOD(MirroredRun, "a trainer that has been replaced stops writing and deleting") {
  ToyTrainer first(local, options({.keep_last = 1}));
  first.resume();
  first.train_to(2);
  wait_for_steps(mirror, {2});
  train(other, 3, options({.keep_last = 5}));
  first.train_to(6);
  first.manager.close();
  CHECK_THAT(first.warnings.text(), ContainsSubstring("another trainer has taken over"));
  CHECK(live_steps(local) == Steps{6});
  CHECK(live_steps(mirror) == Steps{2, 3});
  CHECK(Store(mirror).policy().keep_last == 5);
  CHECK(Store(mirror).list(true).size() == 2);
}

TEST_CASE_METHOD(MirroredRun, "changes on the mirror reach a running trainer before it deletes there") {
  ToyTrainer trainer(local, options({.keep_last = 2}));
  trainer.resume();
  trainer.train_to(2);
  wait_for_steps(mirror, {1, 2});
  Store(mirror).pin("1");
  Store(mirror).record("2", {{"score", 1}});
  Store(mirror).set_policy({.keep_last = 1, .keep_best = 1, .best_metric = "score"});
  trainer.train_to(7);
  trainer.manager.close();
  CHECK(live_steps(mirror) == Steps{1, 2, 6, 7});  // The last two await their scores.
  CHECK(Store(local).policy().keep_best == 1);
  CHECK(Store(local).find("1").pinned);
  CHECK(Store(local).find("best").step == 2);
}

TEST_CASE_METHOD(MirroredRun, "a rollback on the mirror holds, also against a trainer that is running") {
  {
    ToyTrainer trainer(local, options());
    trainer.resume();
    trainer.train_to(3);
    wait_for_steps(mirror, {1, 2, 3});
    CHECK(steps_of(Store(mirror).rollback("2").abandoned) == Steps{3});
    trainer.train_to(5);
    trainer.manager.close();
    CHECK_THAT(trainer.warnings.text(), ContainsSubstring("has been rolled back on"));
  }
  CHECK(live_steps(local) == Steps{1, 2, 3, 4, 5});
  CHECK(live_steps(mirror) == Steps{1, 2});
  CHECK_THAT(run_ckpt({"log", mirror}).out, ContainsSubstring("rolled back"));
  train(local, 2, options());
  CHECK(live_steps(local) == Steps{1, 2});
  Store(mirror).undo_rollback();
  CHECK(step_on_new_machine() == 5);
}

TEST_CASE_METHOD(MirroredRun,
                 "a rollback that is undone on the mirror sets aside nothing that it had not got") {
  train(local, 3, options());
  if (GENERATE(true, false)) {
    train(local, 6, {.every = 1});
    Store(mirror).rollback("2");
    Store(mirror).undo_rollback();
  } else {
    ToyTrainer trainer(local, options());
    trainer.resume();
    Store(mirror).rollback("2");
    trainer.train_to(5);
    while (trainer.warnings.text().empty()) sleep_seconds(0.01);
    Store(mirror).undo_rollback();
    trainer.train_to(6);
    trainer.manager.close();
    CHECK(live_steps(mirror).back() == 6);
  }
  train(local, 6, options());
  CHECK(Store(local).list(true).size() == 6);
  CHECK(live_steps(mirror) == Steps{1, 2, 3, 4, 5, 6});
}

TEST_CASE_METHOD(MirroredRun, "uploads go on after a second resume has failed") {
  ToyTrainer trainer(local, options());
  trainer.resume();
  trainer.train_to(1);
  error_from(ErrorCode::mismatch, [&] { trainer.resume({.only = {"absent"}}); });
  trainer.train_to(2);
  trainer.manager.close();
  CHECK(live_steps(mirror) == Steps{1, 2});
}

TEST_CASE_METHOD(MirroredRun, "a fault on this machine is no outage, so a stale disk does not go on") {
  train(local, 1, options());
  train(other, 2, options());
  write_text(temp / "file", "");
  const fs::path usual = fs::temp_directory_path();
  setenv("TMPDIR", (temp / "file").c_str(), 1);
  ToyTrainer trainer(local, options());
  setenv("TMPDIR", usual.c_str(), 1);
  CHECK_THAT(error_from(ErrorCode::invalid_argument, [&] { trainer.resume(); }), ContainsSubstring("TMPDIR"));
}

TEST_CASE_METHOD(MirroredRun, "with keep_local, references, pins, metrics and rollbacks see both places") {
  const Retention policy{.keep_best = 1, .best_metric = "score", .keep_local = 1};
  {
    ToyTrainer trainer(local, options(policy));
    trainer.resume();
    trainer.train_to(5);
    wait_for_steps(local, {5});
    trainer.manager.record({.step = 2}, {{"score", 1}});
    trainer.manager.close();
  }
  CHECK(live_steps(mirror) == Steps{1, 2, 3, 4, 5});
  Store store(local);
  const Checkpoint best = store.open("best");
  CHECK(best.info().step == 2);
  std::vector<float> weights(100);
  best.read_into(best.state().at("model").as<Map>().at("weights").as<SavedTensor>(), view(weights));
  CHECK(weights == ToyTrainer::weights_at(2));
  store.pin("1");
  store.record("3", {{"score", 0.5}});
  CHECK(store.verify("3").at(0).status == Status::ok);
  CHECK(Store(mirror).find("1").pinned);
  CHECK(store.find("best").step == 3);

  CHECK(steps_of(store.rollback("3").abandoned) == Steps{4, 5});
  CHECK_THAT(error_from(ErrorCode::io, [&] { resumed_step(local); }),
             ContainsSubstring("resume with its mirror"));
  train(local, 3, options(policy));
  CHECK(live_steps(local) == Steps{3});
  CHECK(store.undo_rollback().latest.step == 5);

  go_down();
  CHECK(store.prune().errors.empty());
  CHECK(live_steps(local) == Steps{3});
  error_from(ErrorCode::io, [&] { store.find("best"); });
}

TEST_CASE_METHOD(MirroredRun, "a checkpoint is evicted only once its copy has been read back whole") {
  train(local, 2, options());
  damage_data(Store(mirror).find("1").path);
  ToyTrainer trainer(local, options({.keep_local = 1}));
  trainer.resume();
  trainer.manager.close();
  CHECK_THAT(trainer.warnings.text(), ContainsSubstring("is damaged in"));
  CHECK(live_steps(mirror) == Steps{1, 2});
  CHECK(Store(mirror).find("1").status == Status::ok);
  check_all_whole(mirror);
  sync_directories(local, mirror);
  CHECK(live_steps(local) == Steps{2});
}

TEST_CASE_METHOD(MirroredRun, "a mirror that is empty, and should not be, is not filled again") {
  train(local, 3, options({.keep_local = 1}));
  fs::rename(mirror, other);
  fs::create_directory(mirror);
  ToyTrainer trainer(local, options({.keep_local = 1}, 0.1));
  CHECK(trainer.resume() == 3);
  trainer.train_to(5);
  trainer.manager.close();
  CHECK_THAT(trainer.warnings.text(), ContainsSubstring("was last seen in"));
  CHECK(fs::is_empty(mirror));
  CHECK(live_steps(local) == Steps{3, 4, 5});
}

TEST_CASE_METHOD(MirroredRun, "the checkpoint before a loss spike is held when it is only in the mirror") {
  Options settings = options({.keep_last = 2, .keep_local = 1});
  settings.every = 100;
  ToyTrainer trainer(local, settings);
  trainer.resume();
  const auto train_to = [&](std::int64_t step, double loss) {
    while (trainer.at.step < step) {
      trainer.take_step();
      trainer.manager.after_step(trainer.at,
                                 {.loss = loss + 0.01 * static_cast<double>(trainer.at.step % 3)});
    }
  };
  train_to(200, 2);
  wait_for_steps(local, {200});
  train_to(500, 50);
  trainer.manager.close();
  CHECK(live_steps(local) == Steps{500});
  CHECK(live_steps(mirror) == Steps{100, 400, 500});
  CHECK(Store(GENERATE(true, false) ? local : mirror).rollback_before_spike().latest.step == 100);
}

TEST_CASE_METHOD(MirroredRun,
                 "a damaged local file is replaced from the mirror, by a resume and by a repair") {
  train(local, 2, options());
  const fs::path folder = Store(local).find("2").path;
  const std::string name = GENERATE("rank-00000.data", "rank-00000.index", "manifest.json", "origin.json");
  const std::string before = read_text(folder / name);
  GENERATE(true, false) ? flip_bit(folder / name, 20) : static_cast<void>(fs::remove(folder / name));
  if (GENERATE(true, false)) {
    ToyTrainer trainer(local, options());
    CHECK(trainer.resume() == 2);
    CHECK(trainer.is_intact());
  } else {
    CHECK_THAT(run_ckpt({"repair", local, "--dry-run"}).out, ContainsSubstring("would replace"));
    CHECK(read_text(folder / name) != before);
    CHECK(run_ckpt({"repair", local, "--json"}).json()["replaced"] ==
          std::vector{(folder.filename() / name).native()});
  }
  CHECK(read_text(folder / name) == before);
  CHECK(Store(local).find("2").status == Status::ok);
}

TEST_CASE_METHOD(MirroredRun,
                 "a resume passes over a checkpoint that is damaged in the mirror, and says so there") {
  train(local, 3, options());
  damage_data(Store(mirror).find("3").path);
  CHECK(step_on_new_machine() == 2);
  CHECK(Store(mirror).find("3").status == Status::damaged);
}

TEST_CASE_METHOD(MirroredRun, "a file that has gone bad on the local disk is not uploaded") {
  train(local, 2, {.every = 1});
  damage_data(local / "step-00000001");
  CHECK(sync_directories(local, mirror).errors.size() == 1);
  CHECK(steps_of(Store(mirror).list(true)) == Steps{2});
  CHECK(Store(local).find("1").status == Status::damaged);
}

TEST_CASE_METHOD(MirroredRun,
                 "a lost state.json is rebuilt with what the mirror had, and no rollback is made twice") {
  train(local, 3, options({.keep_local = 1}));
  Store(mirror).rollback("2");
  train(local, 5, options({.keep_local = 1}));
  fs::remove(local / "state.json");
  train(local, 6, options({.keep_local = 1}));
  CHECK(live_steps(mirror) == Steps{1, 2, 3, 4, 5, 6});
}

TEST_CASE_METHOD(MirroredRun, "a copy of a run does not inherit its mirror") {
  train(local, 3, options({.keep_local = 2}));
  const auto before = files_below(mirror);
  copy_tree(local, other);
  CHECK(std::ranges::none_of(Store(other).list(), &CheckpointInfo::mirrored));
  error_from(ErrorCode::not_found, [&] { Store(other).find("1"); });
  train(other, 6, {.every = 1, .retention = {.major_every = 1, .keep_major = 1}});
  CHECK(live_steps(other) == Steps{6});
  CHECK(files_below(mirror) == before);
}

TEST_CASE_METHOD(MirroredRun, "init_from takes the weights of a mirror") {
  train(local, 3, options());
  ToyTrainer trainer(other);
  CHECK(trainer.resume({.init_from = mirror, .only = {"model"}}) == 0);
  CHECK(trainer.weights == ToyTrainer::weights_at(3));
}

TEST_CASE_METHOD(MirroredRun,
                 "a single save is mirrored, goes on from the mirror, and is saved during an outage") {
  Warnings warnings;
  const auto save = [&](const fs::path& directory, std::int64_t step) {
    std::vector<float> weights = ToyTrainer::weights_at(step);
    return save_once({directory, Log(warnings.logger())}, options({.keep_last = 2}),
                     {{"model", Map{{"weights", view(weights)}}}}, {.at = {.step = step}});
  };
  CHECK(save(local, 1).mirrored);
  const std::size_t state_bytes = read_text(local / "state.json").size();
  const std::string second = save(local, 2).id;
  CHECK(read_text(local / "state.json").size() == state_bytes);
  error_from(ErrorCode::invalid_state, [&] { save(other, 1); });
  CHECK(save(other, 3).parent == second);
  CHECK(warnings.text().empty());
  go_down();
  CHECK(!save(other, 4).mirrored);
  CHECK_THAT(warnings.text(), ContainsSubstring("is a mount absent?"));
  come_back();
  save(other, 5);
  CHECK(live_steps(mirror) == Steps{4, 5});
  CHECK(step_on_new_machine() == 5);
}

}  // namespace
}  // namespace mirrored_trainer
