#pragma once

#include "mirror/sync.hpp"
#include "support/process.hpp"
#include "support/toy_trainer.hpp"

// A run whose mirror is a directory on a mount that can go away.
struct MirroredRun {
  MirroredRun() { fs::create_directory(temp / "mount"); }

  Options options(Retention retention = {}, double timeout_seconds = 60) const {
    return {.every = 1,
            .retention = std::move(retention),
            .mirror = mirror,
            .mirror_timeout_seconds = timeout_seconds};
  }

  void go_down() const { fs::rename(temp / "mount", temp / "absent"); }
  void come_back() const { fs::rename(temp / "absent", temp / "mount"); }

  // Resumes on a machine that has never seen the run, and checks the weights.
  std::int64_t step_on_new_machine(Retention retention = {}) {
    ToyTrainer trainer(temp / ("machine-" + random_hex()), options(std::move(retention)));
    trainer.resume();
    CHECK(trainer.is_intact());
    return trainer.at.step;
  }

  TempDir temp;
  fs::path local = temp / "run";
  fs::path other = temp / "other";
  fs::path mirror = temp / "mount/mirror";
};

inline SyncReport sync_directories(const fs::path& from, const fs::path& to) {
  return sync_run({from}, {to}, [](std::uint64_t, std::uint64_t) {});
}

inline void wait_for_steps(const fs::path& store, const Steps& steps) {
  const auto is_there = [&] { return fs::exists(store / "state.json") && live_steps(store) == steps; };
  for (const double deadline = steady_seconds() + 60; !is_there() && steady_seconds() < deadline;)
    sleep_seconds(0.01);
  REQUIRE(live_steps(store) == steps);
}

// The bytes of every file by its name, wherever the directory has been moved.
inline std::map<fs::path, std::string> files_below(const fs::path& top) {
  std::map<fs::path, std::string> files;
  for (auto& [path, text] : contents_of(top)) files[path.lexically_relative(top)] = std::move(text);
  return files;
}

inline void check_all_whole(const fs::path& store) {
  for (const CheckpointInfo& info : Store(store).verify()) {
    INFO(info.id << ": " << info.problem);
    CHECK(info.status == Status::ok);
  }
}
