#include "mirror/support.hpp"

namespace mirror_damage {
namespace {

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

}  // namespace
}  // namespace mirror_damage
