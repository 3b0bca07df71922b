#include "trainer/journal.hpp"

#include <cmath>
#include <map>
#include <utility>

#include "trainer/position.hpp"

namespace ckpt::internal {
namespace {

constexpr std::chrono::seconds flush_interval{1};
constexpr std::size_t steps_per_flush = 1000;
constexpr std::size_t most_unwritten_steps = 20'000;  // A disk that hangs must not fill the memory.

template <typename Duration>
double rounded_seconds(Duration time) {
  return std::round(1e6 * std::chrono::duration<double>(time).count()) / 1e6;
}

bool is_running(const std::shared_future<void>& job) {
  return job.valid() && job.wait_for(std::chrono::seconds(0)) == std::future_status::timeout;
}

template <typename Job>
void start(std::shared_future<void>& future, Job job) {
  try {
    future = std::async(std::launch::async, std::move(job));
  } catch (const std::exception&) {
    // Ignored: if no thread can be started, these events are lost.
  }
}

template <typename Number>
void set_if_known(Json& json, const char* name, const std::optional<Number>& number) {
  if (number) json[name] = *number;
}

}  // namespace

Journal::Journal(const Context& context, const Options& options, Path system_root, SideFaults& faults,
                 OnLoss on_loss)
    : context_(context),
      options_(options),
      faults_(faults),
      on_loss_(std::move(on_loss)),
      host_probe_(std::move(system_root)) {}

void Journal::restart_clocks() {
  started_ = last_step_ = last_flush_ = Clock::now();
  saving_ = saving_at_last_step_ = {};
}

void Journal::add(std::int64_t step, const StepInfo& info, const WatchedGpus& gpus) {
  const auto now = Clock::now();
  const auto step_time =
      now - std::exchange(last_step_, now) - (saving_ - std::exchange(saving_at_last_step_, saving_));
  if (options_.log_every > 0)
    unread_.push_back({step, info, context_.now(), rounded_seconds(step_time),
                       rounded_seconds(now - started_), rounded_seconds(saving_)});
  if (options_.readings_every > 0 && step % options_.readings_every == 0) start_readings(step, gpus);
  if (now - last_flush_ >= flush_interval || std::max(unread_.size(), unwritten_.size()) >= steps_per_flush)
    flush();
}

Json Journal::to_event(const Step& step) {
  Json event = new_event("step", step.time);
  event["step"] = step.step;
  if (step.info.loss) event["loss"] = number_to_json(*step.info.loss);
  if (!step.info.metrics.empty()) event["metrics"] = metrics_to_json(step.info.metrics);
  event["step_seconds"] = step.step_seconds;
  event["run_seconds"] = step.run_seconds;
  event["saving_seconds"] = step.saving_seconds;
  return event;
}

void Journal::read_losses() {
  while (!unread_.empty()) {
    Step step = std::move(unread_.front());
    unread_.pop_front();
    complete(step.info, faults_);
    if (step.info.loss)
      faults_.pass_over("a loss was not checked for a spike", [&] { on_loss_(step.step, *step.info.loss); });
    if (step.step % options_.log_every == 0 && unwritten_.size() < most_unwritten_steps)
      unwritten_.push_back(std::move(step));
  }
}

void Journal::flush() {
  last_flush_ = Clock::now();
  read_losses();
  if (!is_running(writing_)) start_writing();
}

std::shared_future<void> Journal::flush_all() {
  flush();
  start_writing();
  return writing_;
}

void Journal::start_writing() {
  if (unwritten_.empty()) return;
  start(writing_, [&context = context_, earlier = writing_, steps = std::exchange(unwritten_, {})]() mutable {
    // The earlier write is let go here, since each write would otherwise keep all those before it in memory.
    if (earlier.valid()) std::exchange(earlier, {}).wait();
    std::vector<Json> events;
    events.reserve(steps.size());
    for (const Step& step : steps) events.push_back(to_event(step));
    append_events(context, events);
  });
}

void Journal::flush_and_wait() {
  if (const auto written = flush_all(); written.valid()) written.wait();
  if (reading_.valid()) reading_.wait();
}

void Journal::note_end(std::string_view event) {
  flush_and_wait();
  Json line = new_event(event, context_.now());
  line["run_seconds"] = rounded_seconds(Clock::now() - started_);
  line["saving_seconds"] = rounded_seconds(saving_);
  append_events(context_, std::vector<Json>(1, line));
}

void Journal::start_readings(std::int64_t step, const WatchedGpus& gpus) {
  if (is_running(reading_)) return;
  Json event = new_event("readings", context_.now());
  event["step"] = step;
  start(reading_, [this, event = std::move(event), gpus]() mutable {
    host_probe_.rediscover();
    const HostReading host = host_probe_.read();
    set_if_known(event, "memory_used", host.cgroup_limit ? host.cgroup_used : host.memory_used);
    set_if_known(event, "memory_total", host.cgroup_limit ? host.cgroup_limit : host.memory_total);
    for (const int index : gpus.indices) {
      const GpuReading reading = gpus.probe->read(index);
      Json& gpu = event["gpus"].emplace_back(Json{{"index", index}});
      set_if_known(gpu, "memory_used", reading.memory_used);
      set_if_known(gpu, "memory_total", reading.memory_total);
      set_if_known(gpu, "temperature", reading.temperature);
      set_if_known(gpu, "load", reading.load);
    }
    append_events(context_, std::vector<Json>(1, event));
  });
}

}  // namespace ckpt::internal
