#include "pipeline/missing_values.hpp"
#include "support/rank_trainer.hpp"

namespace {

Value with_hook(bool is_storable) {
  return Map{{"hook", is_storable ? Value(1) : Value(Tagged(missing_tag, "a lambda"))}};
}

}  // namespace

TEST_CASE("a checkpoint that lacks a value says so, and never displaces the last one that lacks none") {
  const bool overlap = GENERATE(false, true);
  const TempDir temp;
  Value extra = with_hook(true);
  {
    ToyTrainer trainer(temp.path, {.every = 1, .retention = {.keep_last = 1}, .overlap = overlap});
    trainer.manager.track("extra", state_of(extra));
    trainer.resume();
    for (const std::int64_t step : {1, 2, 3, 4, 5}) {
      extra = with_hook(step <= 2);
      trainer.manager.before_update();
      trainer.train_to(step);
    }
    trainer.manager.close();
    CHECK_THAT(trainer.warnings.text(), ContainsSubstring("extra.hook (a lambda)"));
    CHECK(trainer.warnings.text().find("extra.hook") == trainer.warnings.text().rfind("extra.hook"));
  }
  Store(temp.path).prune();
  CHECK(live_steps(temp.path) == Steps{2, 5});
  CHECK_THAT(read_text(temp / "step-00000005/manifest.json"), ContainsSubstring("missing-values"));
  CHECK_THAT(read_text(temp / "step-00000002/manifest.json"), ContainsSubstring(R"("features": [])"));

  ToyTrainer trainer(temp.path, {.every = 1, .retention = {.keep_last = 1}});
  trainer.manager.track("extra", state_of(extra));
  CHECK(trainer.resume() == 5);
  CHECK_THAT(trainer.warnings.text(), ContainsSubstring("may not repeat bit for bit: extra.hook (a lambda)"));
  extra = with_hook(true);
  trainer.train_to(6);
  trainer.manager.close();
  CHECK(live_steps(temp.path) == Steps{6});
}

TEST_CASE("a value that only a follower lacks marks the whole checkpoint") {
  const TempDir temp;
  MemoryJob job;
  run_ranks(job, 2, [&](const RankPtr& ranks) {
    Value extra = with_hook(true);
    RankTrainer trainer(ranks, temp.path, {.every = 1, .retention = {.keep_last = 1}});
    trainer.manager.track("extra", state_of(extra), Scope::per_rank);
    trainer.resume();
    trainer.step();
    extra = with_hook(ranks->rank() == 0);
    trainer.step_to(3);
    trainer.manager.close();
  });
  CHECK(live_steps(temp.path) == Steps{1, 3});
}

TEST_CASE("allow_missing starts a part afresh only while the checkpoint lacks it, and skip is not silent") {
  const TempDir temp;
  train(temp.path, 1, {});
  const auto count_after_resume = [&](const ResumeOptions& options, const std::string& warning) {
    std::int64_t count = 0;
    ToyTrainer trainer(temp.path);
    trainer.manager.track("count", state_of(count));
    trainer.resume(options);
    CHECK_THAT(trainer.warnings.text(), ContainsSubstring(warning));
    CHECK(trainer.warnings.text().empty() == warning.empty());
    const std::int64_t resumed = std::exchange(count, 7);
    trainer.train_to(trainer.at.step + 1);
    trainer.manager.close();
    return resumed;
  };
  CHECK_THAT(error_from(ErrorCode::mismatch, [&] { count_after_resume({}, ""); }),
             ContainsSubstring("put it in `allow_missing`"));
  CHECK_THAT(error_from(ErrorCode::mismatch, [&] { count_after_resume({.allow_missing = {"cuont"}}, ""); }),
             ContainsSubstring("cuont is in"));
  CHECK(count_after_resume({.allow_missing = {"count"}}, "lacks 'count', which starts afresh") == 0);
  CHECK(count_after_resume({.allow_missing = {"count"}}, "") == 7);
  CHECK(count_after_resume({.skip = {"count"}}, "'count' is in the checkpoint, but in `skip`") == 0);
}
