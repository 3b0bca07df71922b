#pragma once

#include <sys/types.h>

#include <functional>
#include <optional>

#include "ckpt/manager.hpp"
#include "trainer/checkpointer.hpp"
#include "trainer/first_save.hpp"
#include "trainer/heartbeat_thread.hpp"
#include "trainer/life_cycle.hpp"
#include "trainer/micro_batch_runner.hpp"
#include "trainer/resume.hpp"
#include "trainer/rewinds.hpp"
#include "trainer/save_orders.hpp"
#include "trainer/spike_watch.hpp"
#include "trainer/update_watch.hpp"

namespace ckpt::internal {

// The parts of the machine that tests replace, beside those in the Context.
struct Machine {
  std::function<double()> seconds = steady_seconds;
  std::function<void(double)> sleep = sleep_seconds;
  Path root = "/";  // This is put in front of /proc and /sys.

  // With 0 there is no heartbeat, so that a test's file system sees only the test's own calls.
  double heartbeat_seconds = 0;
};

// The inside of a Manager. It owns the parts and calls them in order; the state and the rules are in the
// parts. The methods are described in ckpt/manager.hpp.
class Run {
 public:
  Run(Context context, Options options, Machine machine = {});
  Run(const Run&) = delete;
  Run& operator=(const Run&) = delete;
  ~Run();

  bool is_in_forked_child() const;

  void track(std::string name, std::shared_ptr<Stateful> state, Scope scope);
  Value stored_config();
  Progress resume(const ResumeOptions& options);
  Advice after_step(const Progress& at, const StepInfo& info);
  void before_update();
  void start_epoch(const Progress& at);
  void save(const Progress& at, const SaveOptions& options);
  void record(const Progress& at, const Metrics& metrics);
  double run_micro_batches(const Progress& at, std::int64_t batch_size,
                           const std::function<double(const MicroBatch&)>& pass);
  std::int64_t micro_batch_size() const { return batch_sizer_.size(); }
  std::int64_t tune_batch_size(const std::function<void(std::int64_t)>& step, const TuneOptions& options);
  void wait();
  void close(const std::optional<Progress>& at);

  // after_step() is these three in turn. An adapter calls them itself, because it has work to do around a
  // restore, or leaves the rewind to the next start.
  struct StepEnd {
    Advice advice;
    bool is_rewind_due = false;
  };
  StepEnd end_step(const Progress& at, const StepInfo& info);
  void order_rewind();
  Progress rewind(Resumer::Why why);

  const Rewinds& rewinds() const { return rewinds_; }

  // Tells `ckpt status` whether an end without close() has been asked for, and so is no crash.
  void note_stop(bool is_asked_to_stop);

  // Records a fatal out-of-memory error, so that the restart uses smaller batches.
  void note_out_of_memory(const std::string& cause) { micro_batches_.note_out_of_memory(cause); }
  void warn_of_unstorable_state() { checkpointer_.warn_of_unstorable_state(); }

  // Called before after_step() by a trainer whose optimizer calls before_update() through a hook. A step
  // without that call has then either left out its update, or made it where no hook runs.
  void end_hooked_step(bool may_skip);

  // Whether the policy had keep_best at the last resume. Only rank 0 may have the file.
  bool keeps_best() const { return keeps_best_; }

  // The changes apply to the next call that may save. With several ranks, only the leader's count.
  void note_changes(StateChanges changes) { changes_ = changes; }

 private:
  void join();
  Progress restore(const ResumeOptions& options, Resumer::Why why);
  Windows share_settings();
  void check_may_save();
  void note_advice(bool stop);
  void wait_for_mirror(Mirroring::Wait why);
  void move_to(const Progress& at);
  Proposal agree_on_step(const Progress& at, double seconds, bool is_due);
  void resize_micro_batch(const Proposal& granted);
  void save_step(const Proposal& granted, const std::string& due);
  std::optional<Progress> skip_window(const Progress& at, const std::optional<Progress>& before);
  void save_and_finish(const std::optional<Progress>& at);

  Options options_;
  Context context_;
  Machine machine_;
  pid_t pid_;
  SideFaults faults_;
  LifeCycle life_cycle_;
  Tracked tracked_;
  Guard guard_;  // Declared early, so that signals are caught for as long as the store is open.
  Team team_;
  std::optional<StepVote> vote_;  // Set once the ranks have joined.
  Position position_;
  StateChanges changes_;
  ResumeOptions resume_options_;
  bool keeps_best_ = false;
  Schedule schedule_;
  UpdateWatch updates_;
  BatchSizer batch_sizer_;
  SaveOrders orders_;  // Declared before the Saver, whose thread answers them.
  Saver saver_;
  FirstSave first_save_;
  Recorder recorder_;
  SpikeWatch spikes_;
  Rewinds rewinds_;
  Journal journal_;
  Checkpointer checkpointer_;
  MicroBatchRunner micro_batches_;
  HeartbeatThread heartbeat_;  // Declared last, so that it beats only while this trainer has the store.
};

}  // namespace ckpt::internal
