#pragma once

#include <functional>
#include <string>

#include "trainer/checkpointer.hpp"
#include "trainer/life_cycle.hpp"

namespace ckpt::internal {

// Runs a step's batch in slices, and repeats it with smaller ones when memory runs out. It has no state of
// its own.
struct MicroBatchRunner {
  // `move_to` makes `at` the trainer's position. It is called only to save before giving up.
  double run(const Progress& at, std::int64_t batch_size,
             const std::function<double(const MicroBatch&)>& pass,
             const std::function<void()>& move_to) const;

  // Records a fatal out-of-memory error, so that the restart uses smaller batches.
  void note_out_of_memory(const std::string& cause) const;

  // Saves the last finished step if it has no checkpoint, and throws ErrorCode::out_of_memory.
  [[noreturn]] void give_up(const Progress& at, const std::string& cause,
                            const std::function<void()>& move_to) const;

  const Context& context;
  const Team& team;
  LifeCycle& life_cycle;
  Tracked& tracked;
  Position& position;
  Guard& guard;
  BatchSizer& batch_sizer;
  Saver& saver;
  const Checkpointer& checkpointer;
};

}  // namespace ckpt::internal
