#include "formats/fail.hpp"
#include "manager/options.hpp"
#include "manager/run.hpp"
#include "pipeline/parallel.hpp"
#include "tuner/set_aside.hpp"
#include "tuner/size_search.hpp"
#include "tuner/trials.hpp"

namespace ckpt::internal {

// Each size goes on record before its trial, since the kernel gives no notice of a kill.
void Run::announce_trial(const std::string& key, std::int64_t size, std::int64_t fits) {
  if (leads()) {
    update_batch_sizes(context_, [&](BatchSizes& sizes) {
      sizes = {sizes.trainer, sizes.in_use, sizes.too_large, key, 0, size, fits};
    });
  }
  if (!team_) return;
  team_->agree(
      team_->meeting("ready", size, fmt::format("to try the batch size {}", size)), [] { return Value(); },
      [](const List& /*all are there*/) { return Value(); });
}

std::int64_t Run::search_batch_size(const std::function<void(std::int64_t)>& step, const TuneOptions& options,
                                    const std::string& key) {
  std::int64_t max_size = options.max_size;
  if (sizes_.tuning == key && sizes_.on_trial > 0 && sizes_.fits > 0) {
    max_size = sizes_.fits;
    if (leads())
      context_.log.warn("the last start ended in a trial of size {}; trying up to {}", sizes_.on_trial,
                        max_size);
  }
  find_devices();
  SetAside before(context_, tracked_, worker_count(options_.threads));
  const std::function<void()> rewind = tracked_.mark();
  const Phase phase = std::exchange(phase_, Phase::restore_failed);
  const auto put_back = [&] {
    rewind();
    before.put_back();
    memory_.forget_peaks();
  };
  const Trials trials{step, options, tracked_, memory_, machine_.seconds, team_ ? &*team_ : nullptr};
  SizeSearch search(options.min_size, max_size, options.max_slowdown);
  Trial trial;
  try {
    while (const auto size = search.next()) {
      announce_trial(key, *size, std::max(search.largest_fit(), max_size < options.max_size ? *size / 2 : 0));
      trial = trials.run(*size);
      const bool has_room = trial.pressure <= options_.health.memory_threshold - options.headroom;
      search.observe(*size, trial.out_of_memory.empty() && has_room ? std::optional(trial.samples_per_second)
                                                                    : std::nullopt);
      if (!trial.out_of_memory.empty()) put_back();  // an optimizer's step may be half done
      context_.log.info("batch size {}: {}", *size,
                        trial.out_of_memory.empty()
                            ? fmt::format("{:.1f} samples/s, memory at {:.0f}%", trial.samples_per_second,
                                          100 * trial.pressure)
                            : "out of memory");
    }
  } catch (...) {
    // With other ranks, this may be one of them dying of the size, and a device may hang in a collective.
    if (team_) throw;
    announce_trial(key, 0, 0);
    put_back();
    phase_ = phase;
    throw;
  }
  put_back();
  phase_ = phase;
  if (const auto best = search.best()) return *best;
  if (!trial.out_of_memory.empty())
    fail(ErrorCode::out_of_memory, "even a batch of {} does not fit; {}", options.min_size,
         trial.out_of_memory);
  if (leads())
    context_.log.warn("even a batch of {} takes memory to {:.0f}%", options.min_size, 100 * trial.pressure);
  return options.min_size;
}

std::int64_t Run::tune_batch_size(const std::function<void(std::int64_t)>& step, const TuneOptions& options) {
  validate(options);
  if (phase_ == Phase::restore_failed || open_step_)
    fail(ErrorCode::invalid_state,
         "tuning needs a whole state: call it between steps, and not after a failed resume");
  wait();
  join();
  const std::string key =
      fmt::format("sizes {} to {}, world_size {}", options.min_size, options.max_size, seat_.ranks);
  if (options.again || sizes_.tuning != key || sizes_.tuned == 0) {
    sizes_ = {.tuning = key, .tuned = search_batch_size(step, options, key)};
    if (leads()) update_batch_sizes(context_, [&](BatchSizes& sizes) { sizes = sizes_; });
    note("tuned", fmt::format("batch size {}", sizes_.tuned));
    resumed_.reset();
  }
  options_.micro_batch_size = sizes_.tuned;
  noted_size_ = 0;
  settle_micro_batch();
  return sizes_.tuned;
}

}  // namespace ckpt::internal
