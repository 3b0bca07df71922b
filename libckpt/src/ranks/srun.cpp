#include "ranks/srun.hpp"

#include <algorithm>
#include <cstdlib>

#include "formats/fail.hpp"
#include "formats/native/hash.hpp"
#include "formats/text/units.hpp"

namespace ckpt::internal {
namespace {

constexpr const char* tasks_folder_name = ".srun-tasks";
constexpr double alone_after_seconds = 30;  // A task that sees no other for this long is alone.
constexpr double task_poll_seconds = 0.1;
constexpr std::uint64_t longest_host_name = 4096;

// These ports lie below the range from which Linux gives out its own.
constexpr std::uint64_t first_port = 20'000, port_count = 9'000;

// The files of one step's tasks. Each holds the name of its task's host. They stay until another step opens
// the run, because what they say also holds for a later Manager or a restarted trainer of this step.
class TaskFiles {
 public:
  TaskFiles(const Context& context, const std::string& step, std::int64_t task)
      : context_(context),
        folder_(context.directory / tasks_folder_name),
        prefix_(step + "-"),
        own_name_(prefix_ + std::to_string(task)),
        alone_name_(prefix_ + "alone") {}

  // Returns whether all `tasks` have come. It is false if none but this one has.
  bool wait_for(std::int64_t tasks, double timeout_seconds) const {
    FileSystem& fs = *context_.fs;
    create_directories(fs, context_.directory);
    create_directories(fs, folder_, Owner::directory);
    if (is_known_to_be_alone()) return false;
    remove_other_steps();
    replace_file(fs, folder_ / own_name_, context_.host.name);
    const double started = steady_seconds();
    for (std::int64_t arrived = count(); arrived < tasks; arrived = count()) {
      const double waited = steady_seconds() - started;
      if (arrived <= 1 && waited >= std::min(alone_after_seconds, timeout_seconds)) {
        replace_file(fs, folder_ / alone_name_, own_name_);
        context_.log.info(
            "no other srun task has opened {}, so this task saves by itself; switch `distributed` off to "
            "skip this wait",
            context_.directory.native());
        return false;
      }
      if (waited >= timeout_seconds) {
        fail(ErrorCode::rank_lost,
             "only {} of the {} srun tasks have opened {} within {:g} s; every task must open it, on a file "
             "system that all of them share",
             arrived, tasks, context_.directory.native(), timeout_seconds);
      }
      sleep_seconds(task_poll_seconds);
    }
    return !is_known_to_be_alone();
  }

  std::string first_host() const {
    return read_file(*context_.fs, folder_ / (prefix_ + "0"), longest_host_name).value_or("");
  }

 private:
  bool is_known_to_be_alone() const {
    const auto name = read_file(*context_.fs, folder_ / alone_name_, longest_host_name);
    if (!name || name == own_name_) return name.has_value();
    fail(ErrorCode::busy,
         "another srun task has taken {} for itself, because this one came too late; set RANK, WORLD_SIZE, "
         "MASTER_ADDR and MASTER_PORT, or give each task its own directory",
         context_.directory.native());
  }

  void remove_other_steps() const {
    for (const std::string& name : context_.fs->list(folder_)) {
      if (!name.starts_with(prefix_)) remove_file_if_there(*context_.fs, folder_ / name);
    }
  }

  std::int64_t count() const {
    return std::ranges::count_if(context_.fs->list(folder_), [&](const std::string& name) {
      return name.starts_with(prefix_) &&
             name.find_first_not_of("0123456789", prefix_.size()) == std::string::npos;
    });
  }

  const Context& context_;
  Path folder_;
  std::string prefix_;
  std::string own_name_;
  std::string alone_name_;  // This file names the task that has stopped waiting.
};

}  // namespace

Environment join_srun_tasks(const Context& context, const Environment& environment, double timeout_seconds) {
  // SLURM_NTASKS is no sign of a step, because the shell of a batch script has it too.
  if (environment.contains("RANK") || !environment.contains("SLURM_STEP_NUM_TASKS")) return {};
  const auto number = [&](const char* name) {
    const auto found = environment.find(name);
    return found == environment.end() ? 0 : with_context(name, [&] { return parse_count(found->second); });
  };
  const std::int64_t tasks = number("SLURM_STEP_NUM_TASKS"), task = number("SLURM_PROCID");
  if (tasks <= 1) return {};
  // A requeued job keeps its id, and may count its steps from zero again.
  const std::string step =
      fmt::format("{}.{}.{}", number("SLURM_JOB_ID"), number("SLURM_RESTART_COUNT"), number("SLURM_STEP_ID"));
  const TaskFiles files(context, step, task);
  if (!files.wait_for(tasks, timeout_seconds)) return {};
  const std::string host = files.first_host();
  Environment added{{"RANK", std::to_string(task)},
                    {"WORLD_SIZE", std::to_string(tasks)},
                    {"LOCAL_RANK", std::to_string(number("SLURM_LOCALID"))},
                    {"MASTER_ADDR", host == context.host.name ? "localhost" : host},
                    {"MASTER_PORT", std::to_string(first_port + checksum_of(bytes_of(step)) % port_count)}};
  std::erase_if(added, [&](const auto& it) { return environment.contains(it.first); });
  return added;
}

Environment join_srun_tasks(const Context& context, double timeout_seconds) {
  Environment environment;
  for (const char* name :
       {"RANK", "WORLD_SIZE", "LOCAL_RANK", "MASTER_ADDR", "MASTER_PORT", "SLURM_JOB_ID",
        "SLURM_RESTART_COUNT", "SLURM_STEP_ID", "SLURM_STEP_NUM_TASKS", "SLURM_PROCID", "SLURM_LOCALID"}) {
    if (const char* value = std::getenv(name); value && *value) environment[name] = value;
  }
  Environment added = join_srun_tasks(context, environment, timeout_seconds);
  for (const auto& [name, value] : added) setenv(name.c_str(), value.c_str(), 1);
  return added;
}

}  // namespace ckpt::internal
