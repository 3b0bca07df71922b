#include "ranks/srun.hpp"

#include <future>

#include "support/toy_trainer.hpp"

namespace {

Environment srun_task(int task, int tasks, int step = 0) {
  return {{"SLURM_JOB_ID", "42"},
          {"SLURM_STEP_ID", std::to_string(step)},
          {"SLURM_STEP_NUM_TASKS", std::to_string(tasks)},
          {"SLURM_PROCID", std::to_string(task)},
          {"SLURM_LOCALID", std::to_string(task % 2)}};
}

// Tasks 0 and 1 share the host node0, and task 2 is on node1.
std::future<Environment> start_task(const fs::path& directory, Environment environment, double timeout = 60) {
  return std::async(std::launch::async, [directory, environment = std::move(environment), timeout] {
    Context context{directory};
    context.host.name = environment.at("SLURM_PROCID") == "2" ? "node1" : "node0";
    return join_srun_tasks(context, environment, timeout);
  });
}

}  // namespace

TEST_CASE("srun's tasks that open one directory become ranks, in every step and after a restart") {
  const TempDir temp;
  train(temp / "run", 1, {});
  for (const int step : {0, 0, 1}) {
    std::vector<std::future<Environment>> tasks;
    for (const int task : {2, 1, 0}) tasks.push_back(start_task(temp / "run", srun_task(task, 3, step)));
    const Environment last = tasks[0].get(), second = tasks[1].get(), first = tasks[2].get();
    const std::string port = first.at("MASTER_PORT");
    CHECK(last == Environment{{"RANK", "2"},
                              {"WORLD_SIZE", "3"},
                              {"LOCAL_RANK", "0"},
                              {"MASTER_ADDR", "node0"},
                              {"MASTER_PORT", port}});
    CHECK(second.at("MASTER_ADDR") == "localhost");
    CHECK(second.at("MASTER_PORT") == port);
    CHECK(first.at("RANK") == "0");
    CHECK(std::distance(fs::directory_iterator(temp / "run/.srun-tasks"), {}) == 3);
  }
  CHECK(resumed_step(temp / "run") == 1);
}

TEST_CASE("under srun, the user's own address holds") {
  const TempDir temp;
  Environment environment = srun_task(0, 2);
  environment.insert({{"MASTER_ADDR", "head"}, {"MASTER_PORT", "1234"}});
  auto other = start_task(temp.path, srun_task(1, 2));
  CHECK(start_task(temp.path, environment).get() ==
        Environment{{"RANK", "0"}, {"WORLD_SIZE", "2"}, {"LOCAL_RANK", "0"}});
  CHECK(other.get().at("RANK") == "1");
}

TEST_CASE("a batch script's shell, a single task and torchrun's workers look for no other tasks") {
  const TempDir temp;
  Environment worker = srun_task(0, 2);
  worker["RANK"] = "5";
  for (const Environment& it :
       {Environment{{"SLURM_NTASKS", "4"}, {"SLURM_PROCID", "0"}}, srun_task(0, 1), worker})
    CHECK(start_task(temp / "run", it).get().empty());
  CHECK_FALSE(fs::exists(temp / "run"));
}

TEST_CASE("srun's tasks with a directory each are separate runs, and one that comes late is told so") {
  const TempDir temp;
  auto first = start_task(temp / "a", srun_task(0, 2), 0.2);
  CHECK(start_task(temp / "b", srun_task(1, 2), 0.2).get().empty());
  CHECK(first.get().empty());
  CHECK(start_task(temp / "a", srun_task(0, 2)).get().empty());
  CHECK_THAT(error_from(ErrorCode::busy, [&] { start_task(temp / "a", srun_task(1, 2)).get(); }),
             ContainsSubstring("this one came too late"));
}

TEST_CASE("if only some of srun's tasks open a directory, that is an error") {
  const TempDir temp;
  write_text(temp / ".srun-tasks/42.0.0-1", "node0");
  CHECK_THAT(error_from(ErrorCode::rank_lost, [&] { start_task(temp.path, srun_task(0, 3), 0.2).get(); }),
             ContainsSubstring("only 2 of the 3 srun tasks"));
}
