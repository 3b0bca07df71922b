#pragma once

#include <cstdint>
#include <filesystem>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <tuple>
#include <vector>

#include "ckpt/health.hpp"
#include "ckpt/metadata.hpp"
#include "ckpt/retention.hpp"
#include "ckpt/stateful.hpp"

namespace ckpt {

namespace internal {
struct Access;
class Run;
}  // namespace internal

// A trainer exits with this status after Advice::stop. It is EX_TEMPFAIL of sysexits.h: "try again later".
inline constexpr int exit_preempted = 75;

struct Options {
  // These three say when to save, and may be combined. Zero switches one off.
  std::int64_t every = 0;  // steps
  std::int64_t every_epochs = 0;
  double every_seconds = 0;

  // The retention policy, which is written to the run's ckpt.toml. That file can also be edited: for each
  // setting, the latest change wins, whether it was made here or there.
  Retention retention{};

  HealthOptions health{};
  std::int64_t micro_batch_size = 0;  // the size to start with; 0 means the whole batch
  Value config{};                     // stored in every checkpoint; must hold no tensors

  // By default, a save copies the state into staging memory on the host, and writes it in the background. If
  // this is false, every save is durable on return and needs no staging memory.
  bool async = true;

  // If true, parameters and optimizer state are copied while the next step runs. The trainer must then call
  // Manager::before_update().
  bool overlap = false;

  // If true, minor checkpoints share the files of tensors that have not changed, through hard links.
  bool share_unchanged = true;

  // What does not fit into this much staging memory is written from the live tensors while training waits.
  // By default, the only limit is this rank's share of the memory that the host can spare.
  std::optional<std::uint64_t> max_staging_bytes{};

  int threads = 0;  // worker threads; 0 means one for each of this rank's cores, up to 32
  Logger log{};

  // These two say how often a line is added to events.jsonl, in steps. Zero means never.
  std::int64_t log_every = 1;         // the loss and the metrics; 0 also switches off spike detection
  std::int64_t readings_every = 100;  // GPU and host memory, and temperature

  std::shared_ptr<Runtime> runtime{};  // by default, the runtime of the tracked state

  // Under torchrun or srun, the Managers of all ranks save and resume together. Set this to false if this
  // process has the run to itself.
  bool distributed = true;
  double rank_timeout_seconds = 600;  // how long one rank waits for another
  std::shared_ptr<Ranks> ranks{};     // the connection to the other ranks; by default, the runtime's

  // Each checkpoint is copied here in the background, and a run whose disk is gone resumes from here. It is a
  // directory, s3://BUCKET/PATH, gs://..., az://... or rclone:NAME:PATH. See docs/mirror.md.
  std::string mirror{};
  double mirror_timeout_seconds = 600;  // how long close() and a preemption wait for the mirror

  // If true, a lasting divergence of the loss makes after_step() go back to a good checkpoint, and leave out
  // the data at which the loss rose. The trainer must then follow Advice::at. See docs/healing.md.
  bool rewind = false;

  // A fourth way to say when to save: as often as this fraction of the training time allows, such as 0.01.
  double max_overhead = 0;
};

// Says whether the ranks of a job hold the same copy of a tracked state.
enum class Scope {
  replicated,  // the tensors are the same on all ranks, apart from shards and a module's buffers
  per_rank,    // each rank saves and restores its own copy
};

struct ResumeOptions {
  bool required = false;  // if true, an empty store is an error

  // If this store is empty, the weights are taken from this other store or checkpoint folder, and the run
  // starts at step 0.
  std::filesystem::path init_from{};

  // These choose what is restored. Each entry is a tracked name, "rng", or a path within a module such as
  // "model.head". If `init_from` is set, they choose only among its weights, and a later resume from this
  // store restores everything.
  std::vector<std::string> only{};
  std::vector<std::string> skip{};

  bool accept_unhealthy = false;  // also take a checkpoint that holds NaN or is marked suspect

  // Tracked names or paths that keep their present values if the checkpoint lacks them, as an imported one
  // may. Unlike with `skip`, a later checkpoint that has them restores them.
  std::vector<std::string> allow_missing{};

  // If the code now gives an optimizer other options than it gave the saved run, the saved ones replace them,
  // with a warning. If this is true, the new ones stay.
  bool keep_new_options = false;
};

// What the trainer reports about the step that it has just finished.
struct StepInfo {
  std::optional<double> loss{};
  std::optional<double> learning_rate{};  // recorded as the metric "learning_rate"
  std::optional<double> grad_norm{};      // recorded as the metric "grad_norm"
  Metrics metrics{};

  // A callback that fills in values that are costly to read, such as a loss on a GPU. The Manager calls it
  // later, together with those of many other steps, and may call it twice. It must therefore capture by
  // value.
  std::function<void(StepInfo&)> complete{};
};

struct SaveOptions {
  bool major = false;
  std::optional<double> loss{};  // by default, the loss that after_step() was given for this step
  Metrics metrics{};
};

// What Manager::after_step() tells the trainer.
struct Advice {
  bool stop = false;                  // the trainer is asked to stop, and this step is safely on disk
  bool saved = false;                 // a snapshot of this step was taken
  std::int64_t micro_batch_size = 0;  // the size for the next step; 0 means the whole batch

  // This is set if the run has been rewound, or has come to data that it leaves out. The trainer must go on
  // from this position and restart its loader there, or its next call throws ErrorCode::invalid_state.
  std::optional<Progress> at{};

  // `auto [stop, saved, size] = advice` names the first three fields, however many follow.
  template <std::size_t index>
  auto& get() {
    return std::get<index>(std::tie(stop, saved, micro_batch_size));
  }
  template <std::size_t index>
  const auto& get() const {
    return std::get<index>(std::tie(stop, saved, micro_batch_size));
  }
};

// A slice of a batch: `size` samples, starting at `begin`.
struct MicroBatch {
  std::int64_t begin = 0;
  std::int64_t size = 0;
  double weight = 1;  // size / batch size; multiply a mean loss by it before the backward pass
};

struct TuneOptions {
  std::int64_t min_size = 1;
  std::int64_t max_size = 4096;
  std::int64_t steps = 5;       // steps that are timed at each size, after one step to warm up
  double headroom = 0.05;       // how far peak memory must stay under HealthOptions::memory_threshold
  double max_slowdown = 0.1;    // the search ends once throughput is this fraction below the best
  double timeout_seconds = 60;  // how long a rank that ran out of memory waits for the others
  bool again = false;           // tune even if a result is stored
};

// A Manager saves and restores the state of one training run. A trainer calls track() for each part of its
// state, then resume(), then after_step() after each optimizer step, and close() at the end.
//
// Only one trainer at a time writes to a store, and only one thread at a time may call a Manager. With
// several ranks, each rank has a Manager and all make the same calls; see docs/distributed.md.
//
// If a save fails in the background, the next call that saves or waits throws that error, once, after it has
// made its own save. The Manager stays usable.
class Manager {
 public:
  // Creates the directory if needed. Throws ErrorCode::busy if another trainer is using it.
  explicit Manager(const std::filesystem::path& directory, Options options = {});
  Manager(Manager&&) noexcept;
  Manager& operator=(Manager&&) noexcept;

  // Waits for a save that is in progress. It starts no new save, because the trainer may be in the middle of
  // a step. Like close(), it raises again a signal that came too late for after_step().
  ~Manager();

  // Adds `state` to every checkpoint, under `name`. Call it before resume(). A name must not contain dots,
  // and "rng" and "ranks" are reserved.
  void track(std::string name, std::shared_ptr<Stateful> state, Scope scope = Scope::replicated);

  // Returns the Options::config that is stored in the newest undamaged checkpoint, or none in a new
  // directory. A trainer can read it before it builds the model.
  Value stored_config();

  // Restores the newest good checkpoint and returns its position, or step 0 if the store is empty. A good
  // checkpoint is undamaged, free of NaN and not marked suspect; others are skipped with a warning, and if
  // there are only others, it throws. If the checkpoint does not fit the tracked state, the error lists every
  // mismatch, and nothing has been changed. After a step it also throws if the store is still empty, because
  // nothing can take the state back to step 0.
  Progress resume(const ResumeOptions& options = {});

  // Call this after each optimizer step and at.advance(). It logs the step, saves if a save is due, and runs
  // the health guard. With Options::rewind it may restore the tracked state, and throws
  // ErrorCode::invalid_state if the run has diverged and no rewind can help.
  Advice after_step(const Progress& at, const StepInfo& info = {});

  // With Options::overlap, call this before each optimizer step. It waits until the snapshot that
  // after_step() began has been copied. That save fails if this call is left out, or if a steady tensor (see
  // TensorView) is seen to have changed before it.
  void before_update();

  // Call this before an epoch's first batch. It makes the `every_epochs` save, so that the checkpoint
  // includes the effects of validation and of the scheduler's step. Without this call, the first after_step()
  // of the new epoch makes that save.
  void start_epoch(const Progress& at);

  // Saves a checkpoint now, whatever the schedule says. Returns as soon as the state may be changed again;
  // call wait() if the checkpoint must be durable.
  void save(const Progress& at, const SaveOptions& options = {});

  // Attaches metrics to the checkpoint of this step, and saves one if there is none. Call it either on all
  // ranks or on rank 0 alone.
  void record(const Progress& at, const Metrics& metrics);

  // Runs the forward and backward passes of a whole step by calling `pass` for each micro-batch, and returns
  // the weighted sum of the results.
  //
  // If memory runs out, it drops the gradients, restores random number generators, buffers and tracked
  // variables, halves the micro-batch size and starts the batch again. If even size 1 fails, it saves the
  // previous step and throws ErrorCode::out_of_memory. So call it before the step changes anything that is
  // tracked. With several ranks it throws at once, and the restarted job uses smaller micro-batches.
  double run_micro_batches(const Progress& at, std::int64_t batch_size,
                           const std::function<double(const MicroBatch&)>& pass);

  // Returns the current micro-batch size. Zero means the whole batch.
  std::int64_t micro_batch_size() const;

  // Finds the best number of samples per pass and rank, makes it the micro-batch size, and returns it. `step`
  // must run a whole training step on `size` samples. All tracked state is restored afterwards. The result is
  // stored, so after a restart this returns without calling `step`.
  std::int64_t tune_batch_size(const std::function<void(std::int64_t size)>& step,
                               const TuneOptions& options = {});

  // Returns once every save so far is durable.
  void wait();

  // Saves the last step if it is unsaved, waits until all saves are durable, and releases the store. Pass
  // `at` if it has changed since after_step(), for example by next_epoch(). If close() throws, it can be
  // called again.
  void close();
  void close(const Progress& at);

 private:
  friend struct internal::Access;
  explicit Manager(std::unique_ptr<internal::Run> run);
  internal::Run& run() const;

  std::unique_ptr<internal::Run> run_;
};

}  // namespace ckpt

template <>
struct std::tuple_size<ckpt::Advice> : std::integral_constant<std::size_t, 3> {};
template <std::size_t index>
struct std::tuple_element<index, ckpt::Advice>
    : std::tuple_element<index, std::tuple<bool, bool, std::int64_t>> {};
