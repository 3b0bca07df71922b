#include <barrier>

#include "health/signal_watch.hpp"
#include "support/process.hpp"
#include "support/rank_trainer.hpp"

namespace {

// Runs `program` in a process of its own, where the signals have their default action, and returns its
// status.
int status_of_program(const std::function<void()>& program) {
  return wait_for(start_child([&] {
    for (const int signal : {SIGTERM, SIGUSR1}) std::signal(signal, SIG_DFL);
    program();
    return 0;
  }));
}

}  // namespace

TEST_CASE("a signal after the last step ends the process once close() has saved") {
  const int signal = GENERATE(SIGTERM, SIGUSR1);
  const bool overlap = GENERATE(false, true);
  const TempDir temp;
  CHECK(status_of_program([&] {
          ToyTrainer trainer(temp.path, {.every = 2, .overlap = overlap});
          trainer.train_to(2);
          trainer.manager.before_update();
          trainer.train_to(3);
          raise(signal);
          trainer.manager.close();
          _exit(1);
        }) == 128 + signal);
  CHECK(live_steps(temp.path) == Steps{2, 3});
  CHECK(Store(temp.path).status().finished);
  CHECK_THAT(read_text(temp / "events.jsonl"), ContainsSubstring("\"preempted\""));
  CHECK(resumed_step(temp.path) == 3);
}

TEST_CASE("a destructor finishes the save under way before it raises a late signal") {
  const TempDir temp;
  CHECK(status_of_program([&] {
          ToyTrainer trainer(temp.path, {.every = 2, .overlap = true});
          trainer.train_to(2);
          raise(SIGTERM);
        }) == 128 + SIGTERM);
  CHECK(resumed_step(temp.path) == 2);
}

TEST_CASE("a late signal is not raised again after a stop, or if the program deals with it") {
  const std::string how = GENERATE("stopped", "handled before", "handled after", "ignored");
  CAPTURE(how);
  const TempDir temp;
  CHECK(status_of_program([&] {
          const auto handle_once = [](int) {
            static volatile std::sig_atomic_t has_run = 0;
            if (has_run) _exit(1);
            has_run = 1;
          };
          if (how == "handled before") std::signal(SIGTERM, handle_once);
          if (how == "ignored") std::signal(SIGTERM, SIG_IGN);
          ToyTrainer trainer(temp.path);
          if (how == "handled after") std::signal(SIGTERM, handle_once);
          if (how == "stopped") raise(SIGUSR1);
          expect(trainer.train_to(1).stop == (how == "stopped"));
          raise(SIGTERM);
          trainer.manager.close();
        }) == 0);
  CHECK(live_steps(temp.path) == Steps{1});
}

TEST_CASE("with several Managers, a late signal waits for the last, and any of them can answer it") {
  const std::string then = GENERATE("close", "a step", "a step of a new Manager");
  CAPTURE(then);
  const TempDir temp;
  CHECK(status_of_program([&] {
          ToyTrainer outer(temp / "outer"), inner(temp / "inner");
          outer.train_to(1);
          inner.train_to(1);
          raise(SIGTERM);
          inner.manager.close();
          if (then == "a step") expect(outer.train_to(2).stop);
          if (then == "a step of a new Manager") expect(ToyTrainer(temp / "new").train_to(1).stop);
          outer.manager.close();
        }) == (then == "close" ? 128 + SIGTERM : 0));
  CHECK(live_steps(temp / "inner") == Steps{1});
  CHECK(live_steps(temp / "outer") == Steps{then == "a step" ? 2 : 1});
}

TEST_CASE("all ranks save the last step before a late signal ends the job") {
  const TempDir temp;
  CHECK(status_of_program([&] {
          std::barrier collective(2);
          MemoryJob().run(2, [&](const RankPtr& ranks) {
            RankTrainer trainer(ranks, temp.path);
            trainer.step_to(trainer.resume() + 3);
            collective.arrive_and_wait();
            if (trainer.rank == 1) raise(SIGTERM);
            trainer.manager.close();
          });
        }) == 128 + SIGTERM);
  MemoryJob job;
  check_ranks_resume_at(job, 2, temp.path, 3);
}

TEST_CASE("a forked process raises its own late signal, whatever its parent watches") {
  const TempDir temp;
  const auto original = std::signal(SIGTERM, SIG_DFL);
  {
    const SignalWatch watch({SIGTERM});
    CHECK(wait_for(start_child([&] {
            ToyTrainer trainer(temp.path);
            trainer.train_to(1);
            raise(SIGTERM);
            trainer.manager.close();
            return 0;
          })) == 128 + SIGTERM);
  }
  std::signal(SIGTERM, original);
  CHECK(live_steps(temp.path) == Steps{1});
}

TEST_CASE("the signal handlers keep errno") {
  const bool is_worker = GENERATE(false, true);
  CHECK(status_of_program([&] {
          struct sigaction earlier{};
          earlier.sa_sigaction = [](int, siginfo_t*, void*) { errno = EINTR; };
          earlier.sa_flags = SA_SIGINFO;
          sigaction(SIGUSR1, &earlier, nullptr);
          std::optional<SignalWatch> watch;
          if (is_worker) {
            leave_signals_to(getpid(), {SIGUSR1});
          } else {
            watch.emplace(std::vector{SIGUSR1});
          }
          errno = ENOSPC;
          raise(SIGUSR1);
          _exit(errno);
        }) == ENOSPC);
}
