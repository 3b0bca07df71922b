#include "save/options.hpp"

#include "formats/fail.hpp"
#include "formats/native/index.hpp"
#include "formats/tree/walk.hpp"

namespace ckpt::internal {
namespace {

constexpr double longest_wait = 1e7;

template <typename Number>
void check_range(std::string_view name, Number value, double lowest = 0, double highest = 1e18) {
  const auto number = static_cast<double>(value);
  if (number >= lowest && number <= highest) return;
  fail(ErrorCode::invalid_argument, "the option {} is {}; it must be from {} to {}", name, value, lowest,
       highest);
}

}  // namespace

Options validated(Options options) {
  check_range("every", options.every);
  check_range("every_epochs", options.every_epochs);
  check_range("every_seconds", options.every_seconds);
  if (options.max_overhead >= 1)
    fail(ErrorCode::invalid_argument, "the option max_overhead is {}; it is a fraction, so 1% is 0.01",
         options.max_overhead);
  check_range("max_overhead", options.max_overhead, 0, 1);
  if (options.rewind && options.log_every == 0)
    fail(ErrorCode::invalid_argument,
         "the option rewind needs the losses, and log_every=0 switches them off");
  check_range("log_every", options.log_every);
  check_range("readings_every", options.readings_every);
  check_range("micro_batch_size", options.micro_batch_size);
  check_range("threads", options.threads, 0, 1024);
  check_range("rank_timeout_seconds", options.rank_timeout_seconds, 0.001, longest_wait);
  check_range("mirror_timeout_seconds", options.mirror_timeout_seconds);
  const HealthOptions& health = options.health;
  check_range("health.memory_threshold", health.memory_threshold, 0, 1);
  check_range("health.memory_hysteresis", health.memory_hysteresis, 0, 1);
  check_range("health.cooldown_seconds", health.cooldown_seconds);
  check_range("health.cooldown_steps", health.cooldown_steps);
  check_range("health.trend_steps", health.trend_steps);
  check_range("health.retry_steps", health.retry_steps);
  check_range("health.memory_interval_seconds", health.memory_interval_seconds);
  check_range("health.probe_interval_seconds", health.probe_interval_seconds, 0.001, longest_wait);
  check_range("health.max_temperature", health.max_temperature);
  check_range("health.pause_increment_seconds", health.pause_increment_seconds, 0, longest_wait);
  check_range("health.max_pause_seconds", health.max_pause_seconds, 0, longest_wait);
  for_each_leaf(options.config, "config", [](const std::string& path, const Value& leaf) {
    if (leaf.get_if<TensorView>() || leaf.get_if<SavedTensor>())
      fail(ErrorCode::invalid_argument, "{} is a tensor; track it instead", path);
  });
  with_context("config", [&] { encode_trees({}, options.config); });
  return options;
}

void validate(const TuneOptions& options) {
  check_range("min_size", options.min_size, 1);
  check_range("max_size", options.max_size, static_cast<double>(options.min_size));
  check_range("steps", options.steps, 1);
  check_range("headroom", options.headroom, 0, 1);
  check_range("max_slowdown", options.max_slowdown, 0, 1);
  check_range("timeout_seconds", options.timeout_seconds, 0.001, longest_wait);
}

}  // namespace ckpt::internal
