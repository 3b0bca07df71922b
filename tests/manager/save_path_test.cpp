#include <cmath>
#include <future>

#include "ckpt/convert.hpp"
#include "save/save_once.hpp"
#include "support/rank_trainer.hpp"
#include "support/simulated_store.hpp"

namespace {

using SaveWay = std::function<void(const fs::path& directory, const Metadata& metadata)>;

void save_in_one_call(const fs::path& directory, const Metadata& metadata) {
  save_once({directory, Log([](LogLevel, std::string_view) {})}, {}, {{"count", 1}}, metadata);
}

void save_with_manager(const fs::path& directory, const Metadata& metadata) {
  std::int64_t count = 1;
  Manager manager(directory, orderly({.log = [](LogLevel, std::string_view) {}}));
  manager.track("count", state_of(count));
  manager.resume({.accept_unhealthy = true});
  manager.save(metadata.at, {.loss = metadata.loss});
}

void save_as_planned(const fs::path& directory, const Metadata& metadata) {
  PlannedSave save({directory}, {}, metadata);
  save.commit({{"count", "count"}}, {PlannedSave::write_rank({save.folder()}, 0, {}, {{"count", 1}})});
}

void save_by_import(const fs::path& directory, const Metadata& metadata) {
  const TempDir source;
  save_in_one_call(source.path, {.loss = metadata.loss});
  import_checkpoint(Store(source.path).open(), directory,
                    {.step = metadata.at.step, .log = [](LogLevel, std::string_view) {}});
}

// Stops the first write to a data file until it is released, as a slow disk would.
class StalledWrite {
 public:
  explicit StalledWrite(SimulatedFileSystem& disk) {
    disk.hook = [this](const SimulatedFileSystem::Operation& operation) {
      if (operation.name != "write" || operation.path.extension() != ".data" ||
          std::exchange(has_stalled_, true))
        return;
      stalled_.set_value();
      // The limit only keeps a failing test from hanging.
      was_released = released_.get_future().wait_for(std::chrono::minutes(2)) == std::future_status::ready;
    };
  }

  void wait_until_stalled() { stalled_.get_future().wait(); }
  void release() { released_.set_value(); }

  bool was_released = false;

 private:
  bool has_stalled_ = false;
  std::promise<void> stalled_;
  std::promise<void> released_;
};

}  // namespace

TEST_CASE("every way of saving decides kind, finiteness and order alike") {
  const auto [name, save] = GENERATE(table<std::string, SaveWay>({{"a Manager", save_with_manager},
                                                                  {"one call", save_in_one_call},
                                                                  {"a planned save", save_as_planned},
                                                                  {"an import", save_by_import}}));
  INFO(name);
  const TempDir temp;
  Store store(temp.path);
  store.set_policy({.major_every = 10});

  save(temp.path, {.at = {.step = 9}, .loss = 1});
  save(temp.path, {.at = {.step = 10}, .loss = 1});
  save(temp.path, {.at = {.step = 11}, .loss = INFINITY});
  CHECK(store.find("9").metadata->kind == Kind::minor);
  CHECK(store.find("10").metadata->kind == Kind::major);
  CHECK(store.find("10").metadata->finite);
  CHECK_FALSE(store.find("11").metadata->finite);

  CHECK_THAT(
      error_from(ErrorCode::invalid_state, [&, &way = save] { way(temp.path, {.at = {.step = 10}}); }),
      ContainsSubstring("step 10 is below the latest checkpoint of " + temp.path.native() + ", at step 11"));
  CHECK(steps_of(store.list(true)) == Steps{9, 10, 11});
}

TEST_CASE("a loss spike does not wait for the save under way, and holds that save once it has committed") {
  const int size = GENERATE(1, 2);
  const bool overlap = GENERATE(false, true);
  SimulatedFileSystem disk;
  StalledWrite write(disk);
  Options options = orderly({.every = 1100, .retention = {.keep_last = 1}, .overlap = overlap});
  options.async = true;
  options.log_every = 1;

  // The journal reads the losses at least once in 1,000 steps, so the spike is seen by step 2,150.
  MemoryJob job;
  run_ranks(job, size, [&](const RankPtr& ranks) {
    ToyTrainer trainer(context_on(disk), RankTrainer::with(ranks, options));
    for (trainer.resume(); trainer.at.step < 2200;) {
      trainer.manager.before_update();
      if (ranks->rank() == 0 && trainer.at.step == 1101) write.wait_until_stalled();
      if (ranks->rank() == 0 && trainer.at.step == 2150) write.release();
      trainer.take_step();
      trainer.manager.after_step(trainer.at, {.loss = trainer.at.step < 1120 ? 2 : 900});
    }
    trainer.manager.close();
  });
  disk.hook = {};
  CHECK(write.was_released);

  store_on(disk).prune();
  CHECK(steps_of(store_on(disk).list()) == Steps{1100, 2200});
  CHECK(store_on(disk).rollback_before_spike().latest.step == 1100);
}
