#pragma once

#include <sys/types.h>

#include <functional>
#include <optional>

#include "ckpt/manager.hpp"
#include "events/journal.hpp"
#include "health/memory_watch.hpp"
#include "health/monitor.hpp"
#include "health/signal_watch.hpp"
#include "manager/restore.hpp"
#include "manager/saver.hpp"
#include "manager/schedule.hpp"
#include "manager/tracked.hpp"
#include "ranks/step_vote.hpp"
#include "store/batch_sizes.hpp"

namespace ckpt::internal {

double steady_seconds();
void sleep_seconds(double seconds);

// The rest of the world, for a trainer.
struct Machine {
  std::function<double()> seconds = steady_seconds;
  std::function<void(double)> sleep = sleep_seconds;
  Path root = "/";  // of /proc and /sys
};

// What a Manager is: the parts, wired together. Its methods are described in ckpt/manager.hpp.
class Run {
 public:
  Run(Context context, Options options, Machine machine = {});
  Run(const Run&) = delete;
  Run& operator=(const Run&) = delete;
  ~Run();

  bool is_in_forked_child() const;

  void track(std::string name, std::shared_ptr<Stateful> state, Scope scope);

  // resume.cpp
  Value stored_config();
  Progress resume(const ResumeOptions& options);

  Advice after_step(const Progress& at, const StepInfo& info);
  void before_update();
  void start_epoch(const Progress& at);
  void save(const Progress& at, const SaveOptions& options);
  void wait();
  void close(const std::optional<Progress>& at);

  // record.cpp
  void record(const Progress& at, const Metrics& metrics);

  // micro_batches.cpp
  double run_micro_batches(const Progress& at, std::int64_t batch_size,
                           const std::function<double(const MicroBatch&)>& pass);
  std::int64_t micro_batch_size() const { return micro_batch_size_; }
  void note_out_of_memory(const std::string& cause);  // that ends this start

  // tune.cpp
  std::int64_t tune_batch_size(const std::function<void(std::int64_t)>& step, const TuneOptions& options);

 private:
  // logging.cpp
  void note(std::string_view event, std::string_view detail) const;
  void restart_journal(std::int64_t step);
  void hold_before(const Spike& spike);

  // join.cpp
  void join();
  void check_shared_directory(const std::string& writer_token);
  bool leader_chooses(const char* kind, std::int64_t step, const std::function<bool()>& choose);

  bool leads() const { return seat_.rank == 0; }
  std::int64_t major_every() const { return team_ ? agreed_major_every_ : saver_.major_every(); }
  std::optional<Metadata> restore_newest(const ResumeOptions& options);
  void restore_from(TensorReader& reader, const Metadata& metadata, Selection selection);
  void init_from(const ResumeOptions& options);
  void start_at(const Metadata& metadata);
  void check_may_save(const Progress& at);
  void check_updates_announced(const Progress& at);
  void move_to(const Progress& at);
  void watch_devices();
  void find_devices();
  Metadata describe_step(Kind kind, std::string reason);
  std::optional<MemoryAlarm> check_memory(const Progress& at, double seconds);
  Wish own_wish(const Progress& at, double seconds, bool is_due);
  bool attach(const Progress& at, const Metrics& metrics, bool is_past);
  bool do_others_record(const Meeting& meeting);
  void record_alone(const Metrics& metrics, bool durable);
  void drop_unsaved_metrics();
  void send_to_saver(const std::function<Map()>& capture, SaveRequest request);
  std::exception_ptr wait_for_failure();
  // What the trainer waits for.
  enum class Until : std::uint8_t { buffers_copied, copied, durable };
  void write_snapshot(Metadata metadata, Until until);
  void take_snapshot(Metadata metadata, Until until = Until::copied);
  void take_urgent_snapshot(Metadata metadata);
  void announce_trial(const std::string& key, std::int64_t size, std::int64_t fits);
  std::int64_t search_batch_size(const std::function<void(std::int64_t)>& step, const TuneOptions& options,
                                 const std::string& key);
  void settle_micro_batch();
  void note_size_in_use();
  void shrink_micro_batch(const std::string& cause);
  [[noreturn]] void give_up_for_memory(const Progress& at, const std::string& cause);

  Options options_;
  Context context_;
  Machine machine_;
  pid_t pid_;
  Seat seat_;
  Tracked tracked_;
  Schedule schedule_;
  SignalWatch signals_;
  MemoryWatch memory_;
  std::optional<Team> team_;  // with other ranks, once they have met
  std::optional<StepVote> vote_;
  Saver saver_;
  std::optional<Monitor> monitor_;  // after saver_, which its thread calls
  Journal journal_;                 // the leader's is the one in use

  enum class Phase : std::uint8_t { not_resumed, restore_failed, training };
  Phase phase_ = Phase::not_resumed;
  bool has_joined_ = false;
  std::int64_t agreed_major_every_ = 0;
  bool restored_ = false;
  bool devices_known_ = false;
  std::string stop_reason_;  // a signal that has not had its snapshot yet
  bool preempted_ = false;
  bool gave_up_ = false;  // resume() or run_micro_batches() threw, and no step has been finished since

  struct UnsavedAlarm {
    std::string reason;
    std::int64_t raised_at;
    std::int64_t retry_at;
  };
  std::optional<UnsavedAlarm> unsaved_alarm_;

  std::optional<Progress> at_;  // the last step boundary
  StepInfo info_;
  std::optional<Progress> saved_;
  std::int64_t latest_step_ = 0;
  std::optional<std::int64_t> open_step_;  // run_micro_batches has begun the step after this one

  // Recorded on rank 0 alone, for a save by all ranks at this same step.
  struct HeldMetrics {
    Metrics metrics{};
    bool saved_alone = false;
  };
  std::optional<HeldMetrics> held_;
  bool starts_epochs_ = false;
  std::string last_record_;  // the key of that meeting

  std::int64_t micro_batch_size_;
  std::int64_t batch_size_ = 0;  // of this rank
  std::int64_t largest_batch_ = 0;
  std::int64_t noted_size_ = 0;
  std::string sizes_key_;
  BatchSizes sizes_;  // as this start found them
  std::optional<Metadata> resumed_;
};

}  // namespace ckpt::internal
