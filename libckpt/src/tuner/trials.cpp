#include "tuner/trials.hpp"

#include <algorithm>
#include <exception>
#include <vector>

#include "formats/fail.hpp"

namespace ckpt::internal {
namespace {

struct StepResult {
  double seconds = 0;
  double pressure = 0;
  std::string out_of_memory{};
  std::int64_t collectives = 0;  // This is -1 if the ranks' counts differ.

  Value encode() const { return List{seconds, pressure, out_of_memory, collectives}; }

  static StepResult decode(const Value& message) {
    const List& it = message.as<List>();
    return {it.at(0).as<double>(), it.at(1).as<double>(), it.at(2).as<std::string>(),
            it.at(3).as<std::int64_t>()};
  }
};

Value worst_of(const List& messages) {
  StepResult worst = StepResult::decode(messages[0]);
  for (const Value& message : messages) {
    const StepResult result = StepResult::decode(message);
    worst.seconds = std::max(worst.seconds, result.seconds);
    worst.pressure = std::max(worst.pressure, result.pressure);
    if (worst.out_of_memory.empty()) worst.out_of_memory = result.out_of_memory;
    if (worst.collectives != result.collectives) worst.collectives = -1;
  }
  return worst.encode();
}

StepResult take_own_step(const Trials& trials, std::int64_t size) {
  StepResult result;
  const std::int64_t collectives = trials.team.collectives();
  const double started = trials.seconds();
  try {
    trials.step(size);
    for (const auto& device : trials.tracked.devices()) device->synchronize();
    result = {trials.seconds() - started, trials.memory.step_pressure()};
  } catch (const std::exception& error) {
    const auto cause = trials.tracked.out_of_memory_cause(error);
    if (!cause) throw;
    result.out_of_memory = trials.team.is_alone() ? "the error was: " + *cause
                                                  : fmt::format("rank {}: {}", trials.team.rank(), *cause);
  }
  result.collectives = trials.team.collectives() - collectives;
  return result;
}

StepResult take_step(const Trials& trials, std::int64_t size) {
  const StepResult own = take_own_step(trials, size);
  const auto fail_in_collective = [size](const std::string& cause) {
    fail(ErrorCode::out_of_memory,
         "tuning ran out of memory at size {} while other ranks were in a collective; "
         "start the job again, and it will stay under that size. {}",
         size, cause);
  };
  Round round = trials.team.next_round("trial", size, fmt::format("to try the batch size {}", size));
  // A rank that ran out of memory waits for the others only as long as the tuning timeout, because they may
  // be stuck in a collective. A follower's timeout is halved here because Team doubles it.
  if (!own.out_of_memory.empty())
    round.timeout_seconds = trials.options.timeout_seconds / (trials.team.is_leader() ? 1 : 2);
  StepResult all;
  try {
    all = StepResult::decode(trials.team.all_reduce(round, [&] { return own.encode(); }, worst_of));
  } catch (const Error&) {
    if (own.out_of_memory.empty()) throw;
    fail_in_collective(own.out_of_memory);
  }
  if (!all.out_of_memory.empty() && all.collectives < 0) fail_in_collective(all.out_of_memory);
  return all;
}

}  // namespace

Trial Trials::run(std::int64_t size) const {
  memory.forget_peaks();
  Trial trial;
  std::vector<double> times;
  for (std::int64_t done = 0; done <= options.steps; ++done) {
    const StepResult result = take_step(*this, size);
    if (!result.out_of_memory.empty()) return {.out_of_memory = result.out_of_memory};
    trial.pressure = std::max(trial.pressure, result.pressure);
    // The first step only warms up, so it is not timed.
    if (done > 0) times.push_back(result.seconds);
  }
  std::ranges::sort(times);
  trial.samples_per_second = static_cast<double>(size) / std::max(times[times.size() / 2], 1e-9);
  return trial;
}

}  // namespace ckpt::internal
