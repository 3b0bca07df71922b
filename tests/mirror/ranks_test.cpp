#include <barrier>

#include "mirror/support.hpp"
#include "support/rank_trainer.hpp"

namespace mirrored_ranks {
namespace {

// Ranks 0 and 1 are on the first host, and ranks 2 and 3 on the second.
struct TwoHosts : MirroredRun {
  fs::path disk_of(const RankPtr& ranks) const { return ranks->rank() < 2 ? local : other; }

  void run(int size, const Options& settings, const std::function<void(RankTrainer&)>& body) {
    run_ranks(job, size, [&](const RankPtr& ranks) {
      RankTrainer trainer(ranks, disk_of(ranks), settings);
      body(trainer);
    });
  }

  void train(std::int64_t from, std::int64_t to, const Options& settings) {
    run(4, settings, [&](RankTrainer& trainer) {
      expect(trainer.resume() == from);
      expect(from == 0 || trainer.is_whole());
      trainer.step_to(to);
      trainer.manager.close();
    });
  }

  // Saves up to `to` while the mirror is away, and ends with none of that committed.
  void train_into_outage(std::int64_t to, const Retention& policy) {
    std::barrier all(4, [&]() noexcept { go_down(); });
    run(4, options(policy, 0.2), [&](RankTrainer& trainer) {
      trainer.resume();
      all.arrive_and_wait();
      trainer.step_to(to);
      for (const bool closes : {false, true}) {
        try {
          closes ? trainer.manager.close() : trainer.manager.wait();
          expect(false);
        } catch (const Error& error) {
          expect(std::string_view(error.what()).find("not reached") != std::string_view::npos);
        }
      }
    });
    come_back();
  }

  static std::size_t parts_in(const fs::path& directory) {
    return static_cast<std::size_t>(std::ranges::distance(fs::directory_iterator(directory / ".parts")));
  }

  MemoryJob job;
};

TEST_CASE_METHOD(MirroredRun, "ranks with one disk resume from the mirror, in full or in part") {
  MemoryJob job;
  train_ranks(job, 3, local, 2, options());
  CHECK(!fs::exists(local / ".parts"));
  const bool skips = GENERATE(false, true);
  run_ranks(job, 3, [&](const RankPtr& ranks) {
    RankTrainer trainer(ranks, other, options());
    expect(trainer.resume({.skip = skips ? std::vector<std::string>{"count"} : std::vector<std::string>{}}) ==
           2);
    expect(skips ? trainer.is_intact() : trainer.is_whole());
  });
  CHECK(live_steps(other) == (skips ? Steps{} : Steps{2}));
}

TEST_CASE_METHOD(TwoHosts,
                 "hosts with separate disks resume after either disk is wiped, and as fewer ranks") {
  Options settings = options({.keep_last = 2, .major_every = 3});
  settings.async = GENERATE(true, false);
  train(0, 5, settings);
  CHECK(live_steps(mirror) == Steps{3, 4, 5});
  CHECK(Store(local).find("latest").step == 5);
  for (const auto& [disk, absent] : {std::pair(local, "rank-00002.data"), {other, "rank-00000.data"}}) {
    CHECK(parts_in(disk) == 1);
    CHECK(std::ranges::none_of(contents_of(disk),
                               [&](const auto& it) { return it.first.filename() == absent; }));
  }
  fs::remove_all(other);
  train(5, 6, settings);
  fs::remove_all(local);
  train(6, 7, settings);
  run(3, settings, [](RankTrainer& trainer) {
    expect(trainer.resume() == 7 && trainer.is_whole());
    trainer.step_to(8);
    trainer.manager.wait();
  });
  CHECK(live_steps(mirror) == Steps{3, 6, 7, 8});
  check_all_whole(mirror);
}

TEST_CASE_METHOD(TwoHosts, "with separate disks, wait and a stop mean that the save is in the mirror") {
  Options settings = options();
  settings.every = 2;
  settings.health.signals = {SIGUSR1};
  std::barrier all(4, []() noexcept { raise(SIGUSR1); });
  run(4, settings, [&](RankTrainer& trainer) {
    trainer.resume();
    trainer.step_to(2);
    trainer.manager.wait();
    expect(live_steps(mirror) == Steps{2});
    all.arrive_and_wait();
    while (!trainer.step().stop) sleep_seconds(0.01);
    expect(live_steps(mirror).back() == trainer.at.step);
  });
}

TEST_CASE_METHOD(
    TwoHosts, "saves that never reached the mirror are committed by the next start, if all parts are left") {
  const Retention policy{.keep_last = 1, .major_every = 4};
  train(0, 1, options(policy));
  train_into_outage(7, policy);
  CHECK(live_steps(mirror) == Steps{1});
  CHECK(parts_in(other) ==
        4);  // The committed one, the major, the last, and the one that was last before it.
  if (GENERATE(true, false)) {
    train(7, 7, options(policy));
    CHECK(live_steps(mirror) == Steps{4, 7});
  } else {
    fs::remove_all(GENERATE(true, false) ? local : other);
    train(1, 9, options(policy));
    CHECK(live_steps(mirror) == Steps{4, 8, 9});
  }
  CHECK(Store(mirror).list(true).size() == live_steps(mirror).size());
  CHECK(parts_in(local) == 1);
  CHECK(parts_in(other) == 1);
  check_all_whole(mirror);
}

TEST_CASE_METHOD(TwoHosts,
                 "a start elsewhere that saves nothing does not drop saves that wait on the disks") {
  const Retention policy{.keep_last = 1, .major_every = 4};
  train(0, 1, options(policy));
  train_into_outage(7, policy);
  run_ranks(job, 2, [&](const RankPtr& ranks) {
    expect(RankTrainer(ranks, temp / "third", options(policy)).resume() == 1);
  });
  train(7, 7, options(policy));
  CHECK(live_steps(mirror) == Steps{4, 7});
}

TEST_CASE_METHOD(TwoHosts, "a save whose part is lost is never reported as committed") {
  std::barrier resumed(4, [&]() noexcept { go_down(); });
  std::barrier saved(4, [&]() noexcept {
    fs::remove(fs::directory_iterator(other / ".parts")->path() / "rank-00003.data");
    come_back();
  });
  Options settings = options();
  settings.async = false;
  run(4, settings, [&](RankTrainer& trainer) {
    trainer.resume();
    resumed.arrive_and_wait();
    trainer.step();
    saved.arrive_and_wait();
    for (int attempt = 0; attempt < 2; ++attempt) {
      try {
        trainer.manager.wait();
        expect(false);
      } catch (const Error& error) {
        expect(std::string_view(error.what()).find("none of the job's hosts") != std::string_view::npos);
      }
    }
    trainer.step();
    trainer.manager.close();
  });
  CHECK(steps_of(Store(mirror).list(true)) == Steps{2});
}

TEST_CASE("ranks wait for one that is busy with a download for longer than their timeout", "[slow]") {
  MemoryJob job;
  const int slow = GENERATE(0, 1);
  run_ranks(job, 2, [&](const RankPtr& ranks) {
    Team team({ranks->rank(), 2}, 0.5);
    team.connect(ranks);
    for (const double end = steady_seconds() + 1.3; team.rank() == slow && steady_seconds() < end;
         sleep_seconds(0.01))
      team.note_busy();
    team.barrier(team.next_round("end", 0, "to end"));
  });
}

TEST_CASE_METHOD(TwoHosts, "a damaged part on either host is read from the mirror instead") {
  train(0, 2, options());
  const std::string id = Store(mirror).find("latest").id;
  flip_bit((GENERATE(true, false) ? local / ".parts" / id / "rank-00000.data"
                                  : other / ".parts" / id / "rank-00003.data"),
           20);
  train(2, 3, options());
  check_all_whole(mirror);
}

TEST_CASE_METHOD(TwoHosts, "with separate disks, metrics and rollbacks reach checkpoints that no host has") {
  const Options settings = options({.keep_last = 1, .keep_best = 1, .best_metric = "score"});
  const bool all_record = GENERATE(true, false);
  run(4, settings, [&](RankTrainer& trainer) {
    trainer.resume();
    for (const double score : {3.0, 1.0, 2.0, 4.0, 5.0}) {
      trainer.step();
      if (all_record || trainer.rank == 0) trainer.manager.record(trainer.at, {{"score", score}});
    }
    trainer.manager.close();
  });
  CHECK(parts_in(other) == 1);
  CHECK(live_steps(mirror) == Steps{2, 5});
  CHECK(steps_of(Store(GENERATE(true, false) ? local : mirror).rollback("best").abandoned) == Steps{5});
  train(2, 3, settings);
  CHECK(live_steps(mirror) == Steps{2, 3});
}

TEST_CASE_METHOD(TwoHosts, "a run from one disk moves to separate ones before its last save was mirrored") {
  train_ranks(job, 4, local, 2, {.every = 1});
  train(2, 3, options());
  CHECK(live_steps(mirror) == Steps{1, 2, 3});
}

}  // namespace
}  // namespace mirrored_ranks
