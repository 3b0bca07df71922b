#include "trainer/micro_batch_runner.hpp"

#include <optional>

#include "events/events.hpp"
#include "formats/fail.hpp"

namespace ckpt::internal {

void MicroBatchRunner::note_out_of_memory(const std::string& cause) const {
  life_cycle.note_failure();
  note_event(context, out_of_memory_event, "",
             team.is_alone() ? cause : fmt::format("rank {}: {}", team.rank(), cause));
  batch_sizer.note_out_of_memory();
}

void MicroBatchRunner::give_up(const Progress& at, const std::string& cause,
                               const std::function<void()>& move_to) const {
  life_cycle.note_failure();
  position.abandon_step();
  move_to();
  checkpointer.wait_for_failure();
  saver.release_staging();
  if (position.has_unsaved_step())
    checkpointer.save_urgently(checkpointer.describe(Kind::emergency, "out of memory"));
  note_event(context, out_of_memory_event, "", cause);
  fail(ErrorCode::out_of_memory, "out of memory even with micro-batches of 1; {}. {}",
       at.step > 0 ? fmt::format("step {} is saved", at.step) : "no step had been finished", cause);
}

double MicroBatchRunner::run(const Progress& at, std::int64_t batch_size,
                             const std::function<double(const MicroBatch&)>& pass,
                             const std::function<void()>& move_to) const {
  // A second call within one step comes after changes that can't be undone.
  const bool is_first_call = position.is_past_open_step(at);
  guard.find_devices();
  // One rank can't repeat a pass, because the others are in the middle of its collectives.
  const std::function<void()> undo_pass = team.is_alone() ? tracked.mark() : nullptr;
  position.begin_step(at.step);
  batch_sizer.note_batch_size(batch_size);

  while (true) {
    const std::int64_t size = batch_sizer.slice_size(batch_size);
    std::optional<std::string> cause;
    try {
      return run_slices(batch_size, size, pass);
    } catch (const std::exception& error) {
      cause = tracked.out_of_memory_cause(error);
      if (!cause) throw;
    }
    if (!undo_pass) {
      note_out_of_memory(*cause);
      fail(ErrorCode::out_of_memory, "rank {} is out of memory with micro-batches of {}{}. {}", team.rank(),
           size, size > 1 ? "; a restart will take smaller ones" : "", *cause);
    }
    undo_pass();
    // Otherwise the failed pass's peak would raise an alarm and halve the size again.
    guard.relieve(After::running_out);
    if (size == 1 && is_first_call) give_up(at, *cause, move_to);
    batch_sizer.halve_after_out_of_memory();
    guard.memory().note_new_size(false);
    if (!is_first_call) {
      fail(ErrorCode::out_of_memory,
           "out of memory in a second run_micro_batches within one step, which can't be repeated alone; call "
           "resume(). {}",
           *cause);
    }
  }
}

}  // namespace ckpt::internal
