#include <future>

#include "mirror/support.hpp"
#include "store/locks.hpp"
#include "store/removal.hpp"

namespace mirror_eviction {
namespace {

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

TEST_CASE_METHOD(MirroredRun,
                 "a checkpoint that is evicted in the middle of a call gets its metrics or pin") {
  ToyTrainer trainer(local, options());
  trainer.resume();
  trainer.train_to(4);
  trainer.manager.wait();
  wait_for_steps(mirror, {1, 2, 3, 4});
  Store store(local);
  // The call finds the checkpoint on the disk, and then waits for the lock under which it is removed.
  const auto evict_during = [&](const char* step, const std::function<void()>& call) {
    while (!store.find(step).mirrored) sleep_seconds(0.01);
    const std::string id = store.find(step).id;
    const Context context{.directory = local};
    std::future<void> called;
    {
      const Lock lock = lock_store(context);
      called = std::async(std::launch::async, call);
      sleep_seconds(0.1);
      while (!remove_checkpoint(context, id)) sleep_seconds(0.01);
    }
    CHECK_NOTHROW(called.get());
  };
  evict_during("1", [&] { trainer.manager.record({.step = 1}, {{"score", 1}}); });
  evict_during("2", [&] { store.record("2", {{"score", 2}}); });
  evict_during("3", [&] { store.pin("3"); });
  trainer.manager.close();
  CHECK(Store(mirror).find("1").metadata.value().metrics == Metrics{{"score", 1}});
  CHECK(Store(mirror).find("2").metadata.value().metrics == Metrics{{"score", 2}});
  CHECK(Store(mirror).find("3").pinned);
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

}  // namespace
}  // namespace mirror_eviction
