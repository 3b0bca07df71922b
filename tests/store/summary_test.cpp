#include <thread>

#include "base/process_table.hpp"
#include "store/heartbeat.hpp"
#include "support/toy_trainer.hpp"

using namespace std::chrono_literals;

namespace {

// The files of a trainer that says it is running.
struct RunningTrainer {
  RunState state_after(std::chrono::seconds time, std::optional<std::chrono::seconds> idle = 0s) const {
    Context context{folder.path};
    replace_file(*context.fs, folder / "writer.json", encode_writer(writer));
    clear_heartbeat(context, 0);
    if (idle)
      write_heartbeat(context,
                      {.host = writer.host, .pid = writer.pid, .idle_milliseconds = 1000 * idle->count()});
    write_text(folder / "ckpt.toml", "");
    context.now = [time] { return system_time() + time; };
    return Access::make<Store>(context).summary().state;
  }

  TempDir folder;
  WriterRecord writer{.token = "a",
                      .host = Host::current(),
                      .pid = getpid(),
                      .started = system_time(),
                      .pid_namespace = own_pid_namespace(),
                      .pid_started = own_start_time()};
};

}  // namespace

TEST_CASE(
    "a trainer on this host has stalled if it is idle or silent, and crashed if its process is another") {
  RunningTrainer trainer;
  CHECK(trainer.state_after(0s, 29min) == RunState::running);
  CHECK(trainer.state_after(0s, 31min) == RunState::stalled);
  CHECK(trainer.state_after(2min) == RunState::stalled);
  ++trainer.writer.pid_started;
  CHECK(trainer.state_after(0s) == RunState::crashed);
  trainer.writer.is_asked_to_stop = true;
  CHECK(trainer.state_after(0s) == RunState::stopped);
}

TEST_CASE("a trainer on another host has crashed once its heartbeat is too old for any cache") {
  RunningTrainer trainer;
  trainer.writer.host.name = "far";
  CHECK(trainer.state_after(1min) == RunState::running);
  CHECK(trainer.state_after(1min, 30min) == RunState::stalled);
  CHECK(trainer.state_after(2min) == RunState::crashed);
  // Release 0.1.0 has no heartbeat.
  CHECK(trainer.state_after(29min, std::nullopt) == RunState::running);
  CHECK(trainer.state_after(31min, std::nullopt) == RunState::stalled);
}

TEST_CASE("an exception is a crash, and the next start clears it") {
  const TempDir run;
  error_from(ErrorCode::io, [&] {
    ToyTrainer trainer(run.path, {.every = 2});
    trainer.resume();
    trainer.train_to(3);
    throw Error(ErrorCode::io, "the data is gone");
  });
  const RunSummary crashed = Store(run.path).summary();
  CHECK((crashed.state == RunState::crashed && crashed.step == 2 && crashed.needs_attention));
  train(run.path, 4, {});
  CHECK(Store(run.path).summary().state == RunState::finished);
  CHECK(Store::find_runs(run.path) == std::vector{run.path});
}

TEST_CASE("follow() visits each checkpoint of a trainer beside it, until that ends or the visitor does") {
  const TempDir run;
  const Store store(run.path);
  const std::jthread trainer([&] { train(run.path, 6, {.every = 2}); });
  Steps steps;
  store.follow([&](const Checkpoint& it) { return steps.emplace_back(it.info().step) < 99; }, {.after = 0});
  CHECK(steps == Steps{2, 4, 6});
  store.follow([&](const Checkpoint& it) { return steps.emplace_back(it.info().step) < 4; }, {.after = 0});
  CHECK(steps == Steps{2, 4, 6, 2, 4});
}
