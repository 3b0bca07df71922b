#pragma once

#include <cstdint>
#include <utility>

namespace ckpt::internal {

// Where a Manager is in its life. This decides whether it may save, and whether close() marks the run
// finished.
//
// Invariant: the state is `restoring` whenever the tracked tensors may be partly overwritten.
class LifeCycle {
 public:
  enum class State : std::uint8_t {
    opened,         // Nothing has been resumed or saved. A first save must find the store empty.
    opened_failed,  // Like `opened`, after a resume that threw and changed nothing, or running out of memory.
    restoring,      // A resume or the tuner is changing the state, or threw while it did. Nothing is saved.
    training,
    failed,     // A resume or a step threw, and no step has finished since.
    preempted,  // The last step returned Advice::stop.
  };

  bool has_started() const { return state_ != State::opened && state_ != State::opened_failed; }
  bool is_restoring() const { return state_ == State::restoring; }
  bool is_preempted() const { return state_ == State::preempted; }
  bool may_finish() const { return state_ == State::opened || state_ == State::training; }

  // The trainer saves into an empty store without a resume.
  void start() { state_ = state_ == State::opened_failed ? State::failed : State::training; }

  // Returns the state to pass to one of the next two.
  [[nodiscard]] State begin_restore() { return std::exchange(state_, State::restoring); }
  void finish_resume(State before) { state_ = before == State::preempted ? before : State::training; }
  // The tracked state is again what it was before begin_restore().
  void cancel_restore(State before) { state_ = before; }

  void note_failure() {
    if (state_ == State::opened) state_ = State::opened_failed;
    if (state_ == State::training) state_ = State::failed;
  }

  // A finished step makes up for an earlier failure, even if its save then throws.
  void note_step() {
    if (state_ == State::failed) state_ = State::training;
  }

  void note_advice(bool stop) { state_ = stop ? State::preempted : State::training; }

 private:
  State state_ = State::opened;
};

}  // namespace ckpt::internal
