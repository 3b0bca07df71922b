#include "tuner/tuner.hpp"

#include <algorithm>

#include "base/parallel.hpp"
#include "formats/fail.hpp"
#include "ranks/leader_log.hpp"
#include "tuner/state_backup.hpp"

namespace ckpt::internal {

void Tuner::announce_trial(std::int64_t size, std::int64_t largest_fit) {
  Team& team = trials_.team;
  if (team.is_leader()) {
    update_batch_sizes(context_, [&](BatchSizes& sizes) {
      sizes = {sizes.trainer, sizes.in_use, sizes.too_large, key_, 0, size, largest_fit, sizes.ceiling};
    });
  }
  team.barrier(team.next_round("ready", size, fmt::format("to try the batch size {}", size)));
}

// Returns the last trial. `is_capped` means that an earlier start died in a trial. If this one dies too, the
// next tries half the size, even though no size has been seen to fit.
Trial Tuner::run_trials(SizeSearch& search, bool is_capped, const std::function<void()>& put_back) {
  Trial trial;
  while (const auto size = search.next()) {
    announce_trial(*size, std::max(search.largest_fit(), is_capped ? *size / 2 : 0));
    trial = trials_.run(*size);
    if (!trial.out_of_memory.empty()) {
      search.observe(*size, std::nullopt);
      put_back();  // The optimizer's step may be half done.
      context_.log.info("batch size {}: out of memory", *size);
      continue;
    }
    const bool has_room = trial.pressure <= options_.health.memory_threshold - trials_.options.headroom;
    search.observe(*size, has_room ? std::optional(trial.samples_per_second) : std::nullopt);
    context_.log.info("batch size {}: {:.1f} samples/s, memory at {:.0f}%", *size, trial.samples_per_second,
                      100 * trial.pressure);
  }
  return trial;
}

std::int64_t Tuner::run(const BatchSizes& stored) {
  const TuneOptions& wanted = trials_.options;
  const LeaderLog log(context_, trials_.team);
  std::int64_t max_size = wanted.max_size;
  if (stored.tuning == key_ && stored.on_trial > 0 && stored.fits > 0) {
    max_size = stored.fits;
    log.warn("the last start died while the tuner was trying a batch size of {}; now trying sizes up to {}",
             stored.on_trial, max_size);
  }

  StateBackup backup(context_, trials_.tracked, worker_count(options_.threads));
  const std::function<void()> undo_pass = trials_.tracked.mark();
  const auto put_back = [&] {
    undo_pass();
    backup.restore();
    trials_.memory.forget_peaks();
  };
  SizeSearch search(wanted.min_size, max_size, wanted.max_slowdown);
  Trial last;
  is_state_intact_ = false;
  try {
    last = run_trials(search, max_size < wanted.max_size, put_back);
  } catch (...) {
    // With several ranks, the error may mean that another rank has died of this size. The trial then stays on
    // record, and nothing is put back, because a device may hang in a collective.
    if (!trials_.team.is_alone()) throw;
    announce_trial(0, 0);
    put_back();
    is_state_intact_ = true;
    throw;
  }
  put_back();
  is_state_intact_ = true;

  if (const auto best = search.best()) return *best;
  if (!last.out_of_memory.empty())
    fail(ErrorCode::out_of_memory, "even a batch of {} does not fit; {}", wanted.min_size,
         last.out_of_memory);
  log.warn(
      "even a batch of {} takes memory to {:.0f}%, which leaves too little headroom; using that size anyway",
      wanted.min_size, 100 * last.pressure);
  return wanted.min_size;
}

}  // namespace ckpt::internal
