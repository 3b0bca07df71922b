#include <algorithm>
#include <cstdlib>
#include <utility>

#include "formats/fail.hpp"
#include "manager/run.hpp"
#include "store/names.hpp"

namespace ckpt::internal {
namespace {

double run_slices(std::int64_t batch_size, std::int64_t slice_size,
                  const std::function<double(const MicroBatch&)>& pass) {
  double sum = 0;
  for (std::int64_t begin = 0; begin < batch_size; begin += slice_size) {
    const std::int64_t size = std::min(slice_size, batch_size - begin);
    const double weight = static_cast<double>(size) / static_cast<double>(batch_size);
    sum += weight * pass({begin, size, weight});
  }
  return sum;
}

}  // namespace

// A size that the user has changed since wins over one that we had reduced.
void Run::settle_micro_batch() {
  const std::int64_t asked = options_.micro_batch_size;
  std::int64_t size =
      resumed_ && resumed_->full_micro_batch_size == asked ? resumed_->micro_batch_size : asked;
  const std::int64_t too_large = sizes_.trainer == sizes_key_ ? sizes_.too_large : 0;
  if (too_large > 0 && (size == 0 || size >= too_large)) size = (too_large + 1) / 2;
  if (std::exchange(micro_batch_size_, size) != size && size != asked && leads())
    context_.log.warn("going on with micro-batches of {}, as reduced earlier in this run", size);
  note_size_in_use();
}

// A process that the kernel kills can't say what size it had, so `ckpt run` is told in advance.
void Run::note_size_in_use() {
  largest_batch_ = std::max(largest_batch_, batch_size_);
  std::int64_t size = micro_batch_size_ > 0 ? micro_batch_size_ : largest_batch_;
  if (largest_batch_ > 0) size = std::min(size, largest_batch_);
  if (std::exchange(noted_size_, size) == size || !leads() || !std::getenv(attempt_variable)) return;
  update_batch_sizes(context_, [&](BatchSizes& sizes) {
    if (std::exchange(sizes.trainer, sizes_key_) != sizes_key_) sizes.too_large = 0;
    sizes.in_use = size;
  });
}

void Run::note_out_of_memory(const std::string& cause) {
  gave_up_ = true;
  note_event(context_, "out of memory", "", team_ ? fmt::format("rank {}: {}", seat_.rank, cause) : cause);
  update_batch_sizes(context_, [&](BatchSizes& sizes) {
    if (std::exchange(sizes.trainer, sizes_key_) != sizes_key_) sizes.too_large = 0;
    sizes.note_out_of_memory(noted_size_);
  });
}

void Run::shrink_micro_batch(const std::string& cause) {
  std::int64_t size = micro_batch_size_ > 0 ? micro_batch_size_ : batch_size_;
  if (batch_size_ > 0) size = std::min(size, batch_size_);
  if (size <= 1) return;
  micro_batch_size_ = (size + 1) / 2;
  const std::string message =
      fmt::format("micro-batches go from {} to {}: {}", size, micro_batch_size_, cause);
  if (leads()) context_.log.warn("{}", message);
  note("micro-batch reduced", message);
  note_size_in_use();
}

void Run::give_up_for_memory(const Progress& at, const std::string& cause) {
  gave_up_ = true;
  open_step_.reset();
  move_to(at);
  wait_for_failure();
  saver_.release_staging();
  const bool has_work = saved_ ? saved_->step != at.step : at.step > 0;
  if (has_work) take_urgent_snapshot(describe_step(Kind::emergency, "out of memory"));
  note_event(context_, "out of memory", "", cause);
  fail(ErrorCode::out_of_memory, "out of memory even with micro-batches of 1; {}. {}",
       at.step > 0 ? fmt::format("step {} is saved", at.step) : "no step had been finished", cause);
}

double Run::run_micro_batches(const Progress& at, std::int64_t batch_size,
                              const std::function<double(const MicroBatch&)>& pass) {
  if (batch_size < 1)
    fail(ErrorCode::invalid_argument, "the batch size is {}; it must be 1 or more", batch_size);
  // A second call within one step comes after changes that we can't undo.
  const bool state_is_whole = !open_step_ || *open_step_ < at.step;
  join();
  find_devices();
  const std::function<void()> rewind = team_ ? nullptr : tracked_.mark();
  open_step_ = at.step;
  batch_size_ = batch_size;
  note_size_in_use();
  while (true) {
    const std::int64_t size = micro_batch_size_ > 0 ? std::min(micro_batch_size_, batch_size) : batch_size;
    std::string cause;
    try {
      return run_slices(batch_size, size, pass);
    } catch (const std::exception& error) {
      auto found = tracked_.out_of_memory_cause(error);
      if (!found) throw;
      cause = std::move(*found);
    }
    // The others are in the middle of this step's collectives, which one rank can't take back.
    if (team_) {
      note_out_of_memory(cause);
      fail(ErrorCode::out_of_memory, "rank {} is out of memory with micro-batches of {}{}. {}", seat_.rank,
           size, size > 1 ? "; a restart will take smaller ones" : "", cause);
    }
    rewind();
    memory_.relieve();  // or the failed pass's peak would raise an alarm, and halve the size once more
    if (size == 1 && state_is_whole) give_up_for_memory(at, cause);
    shrink_micro_batch("out of memory");
    if (!state_is_whole) {
      fail(ErrorCode::out_of_memory,
           "out of memory in a second run_micro_batches within one step, which can't be repeated alone; call "
           "resume(). {}",
           cause);
    }
  }
}

}  // namespace ckpt::internal
