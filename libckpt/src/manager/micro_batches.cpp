#include <algorithm>
#include <new>
#include <utility>

#include "formats/fail.hpp"
#include "manager/run.hpp"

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

bool is_out_of_memory(const std::exception& error, const Runtime* runtime) {
  const auto* ours = dynamic_cast<const Error*>(&error);
  return dynamic_cast<const std::bad_alloc*>(&error) || (ours && ours->code() == ErrorCode::out_of_memory) ||
         (runtime && runtime->is_out_of_memory(error));
}

}  // namespace

void Run::shrink_micro_batch(const std::string& cause) {
  std::int64_t size = micro_batch_size_ > 0 ? micro_batch_size_ : batch_size_;
  if (batch_size_ > 0) size = std::min(size, batch_size_);
  if (size <= 1) return;
  micro_batch_size_ = (size + 1) / 2;
  const std::string message =
      fmt::format("micro-batches go from {} to {}: {}", size, micro_batch_size_, cause);
  context_.log.warn("{}", message);
  note_event(context_, "micro-batch reduced", "", message);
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
  find_devices();
  const std::function<void()> rewind = tracked_.mark();
  open_step_ = at.step;
  batch_size_ = batch_size;
  while (true) {
    const std::int64_t size = micro_batch_size_ > 0 ? std::min(micro_batch_size_, batch_size) : batch_size;
    std::string cause;
    try {
      return run_slices(batch_size, size, pass);
    } catch (const std::exception& error) {
      if (!is_out_of_memory(error, tracked_.runtime.get())) throw;
      cause = std::string_view(error.what()).substr(0, std::string_view(error.what()).find('\n'));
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
