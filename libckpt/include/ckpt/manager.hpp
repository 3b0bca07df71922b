#pragma once

#include <cstdint>
#include <filesystem>
#include <functional>
#include <memory>
#include <optional>
#include <string>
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

// What a trainer exits with after Advice::stop: "try again later", as in sysexits.h.
inline constexpr int exit_preempted = 75;

struct Options {
  // When to save, in any mix. Zero is never.
  std::int64_t every = 0;  // steps
  std::int64_t every_epochs = 0;
  double every_seconds = 0;

  Retention retention{};  // seeds ckpt.toml; for each setting, the last change wins, here or there
  HealthOptions health{};
  std::int64_t micro_batch_size = 0;  // to start with; 0 is the whole batch
  Value config{};                     // stored in every checkpoint; no tensors

  bool async = true;     // false: every save is durable on return, and needs no staging memory
  bool overlap = false;  // copy parameters and optimizer state during the next step; see before_update()
  bool share_unchanged = true;  // minor checkpoints share the files of tensors that have not changed
  std::optional<std::uint64_t> max_staging_bytes{};  // a larger state is streamed; by default, what is free
  int threads = 0;                                   // 0: one per core, at most 8
  Logger log{};

  // In steps, for events.jsonl. Zero is never.
  std::int64_t log_every = 1;         // the loss and the metrics; with 0, spikes are not looked for
  std::int64_t readings_every = 100;  // GPU and host memory, and temperature

  std::shared_ptr<Runtime> runtime{};  // by default, that of the tracked state

  // Under torchrun, the Managers of all ranks work as one. False: this process has the run to itself.
  bool distributed = true;
  double rank_timeout_seconds = 600;  // how long one rank waits for another
  std::shared_ptr<Ranks> ranks{};     // by default, the runtime's
};

enum class Scope {
  replicated,  // its tensors are the same on all ranks, apart from shards and a module's buffers
  per_rank,
};

struct ResumeOptions {
  bool required = false;  // an empty store is an error

  // A store or a checkpoint's folder to take weights from if this store is empty. The run starts at step 0.
  std::filesystem::path init_from{};

  // Tracked names, "rng", or paths within a module such as "model.head". With `init_from` they choose
  // among its weights, and a restart restores everything.
  std::vector<std::string> only{};
  std::vector<std::string> skip{};

  bool accept_unhealthy = false;  // also take a checkpoint that holds NaN or is marked suspect
};

struct StepInfo {
  std::optional<double> loss{};
  std::optional<double> learning_rate{};  // these two become metrics of the same names
  std::optional<double> grad_norm{};
  Metrics metrics{};

  // Fills in what is costly to read, such as a loss on a GPU. Called later, for many steps at once, and
  // maybe twice: so capture by value.
  std::function<void(StepInfo&)> complete{};
};

struct SaveOptions {
  bool major = false;
  std::optional<double> loss{};  // by default, what after_step was given for this step
  Metrics metrics{};
};

struct Advice {
  bool stop = false;   // a signal came, and this step is on disk
  bool saved = false;  // a snapshot of this step was taken
  std::int64_t micro_batch_size = 0;
};

struct MicroBatch {
  std::int64_t begin = 0;
  std::int64_t size = 0;
  double weight = 1;  // its share of the batch; scale a mean loss by it before the backward pass
};

struct TuneOptions {
  std::int64_t min_size = 1;
  std::int64_t max_size = 4096;
  std::int64_t steps = 5;       // timed at each size, after one to warm up
  double headroom = 0.05;       // how far a step's peak must stay under HealthOptions::memory_threshold
  double max_slowdown = 0.1;    // the search ends once samples per second are this far under the best
  double timeout_seconds = 60;  // how long a rank that ran out of memory waits for the others
  bool again = false;           // tune even if a result is stored
};

// A trainer's hold on its run: the one writer of a store. For one thread at a time. A save that failed in
// the background is thrown, once, by the next call that saves or waits, after that call's own save; the
// Manager stays usable. With several ranks, each has a Manager and makes the same calls; see
// docs/distributed.md.
class Manager {
 public:
  // Creates the directory if needed. Throws ErrorCode::busy if another trainer has it.
  explicit Manager(const std::filesystem::path& directory, Options options = {});
  Manager(Manager&&) noexcept;
  Manager& operator=(Manager&&) noexcept;

  // Waits for a save that is under way, and takes none: half a step is never saved.
  ~Manager();

  // Before resume(). A name has no dots, and "rng" and "ranks" are taken.
  void track(std::string name, std::shared_ptr<Stateful> state, Scope scope = Scope::replicated);

  // Options::config of the checkpoint that resume() would take; none in a new directory.
  Value stored_config();

  // Restores the newest good checkpoint, passing over damaged ones with a warning. Every mismatch is
  // listed before anything is changed. Throws if there are checkpoints and none is good.
  Progress resume(const ResumeOptions& options = {});

  // After each optimizer step and at.advance(): logs, saves if it is due, and runs the health guard.
  Advice after_step(const Progress& at, const StepInfo& info = {});

  // With Options::overlap, before each optimizer step: waits until after_step's snapshot has been copied.
  // That save fails if this is skipped, or if a steady tensor is seen to have changed before it.
  void before_update();

  // Before an epoch's first batch: takes the `every_epochs` save, so that it follows validation and the
  // scheduler's step. Without this call, that save comes with the first after_step in the new epoch.
  void start_epoch(const Progress& at);

  // Returns once the state may be changed again.
  void save(const Progress& at, const SaveOptions& options = {});

  // Attaches metrics to that step's checkpoint, saving one if there is none. For all ranks, or rank 0 alone.
  void record(const Progress& at, const Metrics& metrics);

  // Runs a whole step's forward and backward passes, a slice at a time, and returns the weighted sum of
  // what `pass` returns. When memory runs out it drops the gradients, puts back RNGs, buffers and tracked
  // variables, halves the slice and starts the batch again. At size 1 it saves the step before this one
  // and throws ErrorCode::out_of_memory; so call it before the step changes anything that is tracked.
  // With several ranks it throws at once, and the next start takes a smaller slice.
  double run_micro_batches(const Progress& at, std::int64_t batch_size,
                           const std::function<double(const MicroBatch&)>& pass);
  std::int64_t micro_batch_size() const;  // 0 is the whole batch

  // Finds the best number of samples per pass and rank, makes it the micro-batch size, and returns it.
  // `step` is a whole training step on that many samples. All that is tracked is put back afterwards. The
  // result is stored, so a restart returns it without calling `step`.
  std::int64_t tune_batch_size(const std::function<void(std::int64_t size)>& step,
                               const TuneOptions& options = {});

  // Returns once every save so far is durable.
  void wait();

  // Saves the last step if it is unsaved, waits, and lets go of the store. Pass `at` if it has moved
  // since after_step, as by next_epoch(). After an error, close() can be called again.
  void close();
  void close(const Progress& at);

 private:
  friend struct internal::Access;
  explicit Manager(std::unique_ptr<internal::Run> run);
  internal::Run& run() const;

  std::unique_ptr<internal::Run> run_;
};

}  // namespace ckpt
