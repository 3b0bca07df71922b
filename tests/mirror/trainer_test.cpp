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
  REQUIRE(run_ckpt({"report", local, "-o", local / "../run.html"}).status == 0);
  CHECK_THAT(read_text(local / "../run.html"), ContainsSubstring("major, in the mirror"));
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
    CHECK_THAT(trainer.warnings.text(), ContainsSubstring("mount its file system") &&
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
  CHECK_THAT(warnings.text(), ContainsSubstring("mount its file system"));
  come_back();
  save(other, 5);
  CHECK(live_steps(mirror) == Steps{4, 5});
  CHECK(step_on_new_machine() == 5);
}

}  // namespace
}  // namespace mirrored_trainer
