#pragma once

#include <exception>
#include <string>

#include "save/saver.hpp"
#include "trainer/batch_sizer.hpp"
#include "trainer/guard.hpp"
#include "trainer/journal.hpp"
#include "trainer/position.hpp"
#include "trainer/recorder.hpp"
#include "trainer/schedule.hpp"
#include "trainer/update_watch.hpp"

namespace ckpt::internal {

// Takes a checkpoint of the current position: it collects the metadata from the trainer's parts, hands the
// state to the Saver, and tells the parts that it is saved. It has no state of its own.
struct Checkpointer {
  // How far a save gets before the call returns.
  enum class Until : std::uint8_t {
    buffers_copied,  // Steady tensors are copied during the next step.
    copied,
    durable,
  };

  Metadata describe(Kind kind, std::string reason) const;

  // Waits for the save under way, and returns its failure, if any. An offer that is still open is no save
  // yet, and is not waited for.
  std::exception_ptr wait_for_failure() const;
  void wait() const;

  // Waits for the save before, takes this one, and only then throws an earlier failure.
  void save(Metadata metadata, Until until = Until::copied) const;
  // The checkpoint is durable on return, and an earlier failure is not thrown.
  void save_urgently(Metadata metadata) const;

  // The save at the end of a step. `due` is its reason, which may be empty if the guard has asked for it.
  void save_as_granted(const Proposal& granted, const std::string& due, Until until) const;
  // The save that the Recorder has chosen, if any.
  void save_for_metrics(Recorder::Save save, const Metrics& metrics, StateChanges changes, Until until) const;
  // Whether training could go on exactly from a checkpoint of the current step.
  bool has_resume_point() const;

  // For these three, the caller has waited for the save before. write_on_leader() needs a state without
  // shards.
  void write(Metadata metadata, Until until) const;
  void write_on_leader(Metadata metadata, Until until) const;
  void write_as_offered(Metadata metadata, Until until) const;
  bool has_shards() const;
  void warn_of_unstorable_state() const;

  // These three end an overlapped copy. If the trainer gets to a later step first, that save fails.
  void before_update() const;
  void finish_copy() const;
  void check_copy_has_ended(const Progress& at) const;
  // Ends the copy after a step that may have skipped its update. If a tensor has changed after all, on any
  // rank, it returns false, and the save is dropped and due again.
  bool finish_copy_unannounced() const;

  const Context& context;
  const Team& team;
  const std::function<double()>& seconds;
  SideFaults& faults;
  Tracked& tracked;
  Position& position;
  Schedule& schedule;
  UpdateWatch& updates;
  Guard& guard;
  const BatchSizer& batch_sizer;
  Recorder& recorder;
  Journal& journal;
  Saver& saver;
};

}  // namespace ckpt::internal
