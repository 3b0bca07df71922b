#include "ckpt/manager.hpp"

#include <cstdint>
#include <filesystem>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <tuple>
#include <utility>

#include "api/access.hpp"
#include "trainer/run.hpp"

namespace ckpt {

using namespace internal;

namespace {

std::unique_ptr<Run> open_run(const std::filesystem::path& directory, Options options) {
  Context context{directory_to_write(directory, Log(options.log)), Log(options.log)};
  return std::make_unique<Run>(std::move(context), std::move(options),
                               Machine{.heartbeat_seconds = usual_heartbeat_seconds});
}

}  // namespace

Manager::Manager(const std::filesystem::path& directory, Options options)
    : run_(open_run(directory, std::move(options))) {}
Manager::Manager(std::unique_ptr<Run> run) : run_(std::move(run)) {}
Manager::Manager(Manager&&) noexcept = default;

Manager& Manager::operator=(Manager&& other) noexcept {
  const Manager old(std::exchange(run_, std::move(other.run_)));
  return *this;
}

// A forked child leaks the Run on purpose. It has none of the threads that the destructor would wait for, and
// it must not change the store.
Manager::~Manager() {
  if (run_ && run_->is_in_forked_child()) std::ignore = run_.release();
}

Run& Manager::run() const {
  if (!run_) throw Error(ErrorCode::invalid_state, "this Manager is closed");
  if (run_->is_in_forked_child())
    throw Error(ErrorCode::invalid_state, "a Manager can't be used in a forked process");
  return *run_;
}

void Manager::track(std::string name, std::shared_ptr<Stateful> state, Scope scope) {
  run().track(std::move(name), std::move(state), scope);
}
Value Manager::stored_config() { return run().stored_config(); }
Progress Manager::resume(const ResumeOptions& options) { return run().resume(options); }
Advice Manager::after_step(const Progress& at, const StepInfo& info) { return run().after_step(at, info); }
void Manager::before_update() { run().before_update(); }
void Manager::start_epoch(const Progress& at) { run().start_epoch(at); }
void Manager::save(const Progress& at, const SaveOptions& options) { run().save(at, options); }
void Manager::record(const Progress& at, const Metrics& metrics) { run().record(at, metrics); }
std::int64_t Manager::micro_batch_size() const { return run().micro_batch_size(); }

double Manager::run_micro_batches(const Progress& at, std::int64_t batch_size,
                                  const std::function<double(const MicroBatch&)>& pass) {
  return run().run_micro_batches(at, batch_size, pass);
}

std::int64_t Manager::tune_batch_size(const std::function<void(std::int64_t)>& step,
                                      const TuneOptions& options) {
  return run().tune_batch_size(step, options);
}

void Access::note_changes(Manager& manager, bool is_mid_step, bool has_other_weights) {
  manager.run().note_changes({is_mid_step, has_other_weights});
}

void Access::note_out_of_memory(Manager& manager, const std::string& cause) {
  manager.run().note_out_of_memory(cause);
}

void Access::note_requested_end(Manager& manager) { manager.run().note_stop(true); }

void Access::end_hooked_step(Manager& manager, bool may_skip) { manager.run().end_hooked_step(may_skip); }

std::pair<Advice, bool> Access::end_step(Manager& manager, const Progress& at, const StepInfo& info) {
  const auto [advice, is_rewind_due] = manager.run().end_step(at, info);
  return {advice, is_rewind_due};
}

void Access::order_rewind(Manager& manager) { manager.run().order_rewind(); }

Progress Access::rewind(Manager& manager, bool again) {
  return manager.run().rewind(again ? Resumer::Why::after_rewind : Resumer::Why::rewind);
}

std::optional<Progress> Access::skipped_from(const Manager& manager) {
  return manager.run().rewinds().skipped_from();
}

std::int64_t Access::skipped_steps(const Manager& manager) { return manager.run().rewinds().skipped_steps(); }

bool Access::keeps_best(const Manager& manager) { return manager.run().keeps_best(); }

void Access::warn_of_unstorable_state(Manager& manager) { manager.run().warn_of_unstorable_state(); }

void Manager::wait() {
  if (run_) run().wait();
}

void Manager::close() {
  if (run_) run().close(std::nullopt);
  run_.reset();
}

void Manager::close(const Progress& at) {
  if (run_) run().close(at);
  run_.reset();
}

}  // namespace ckpt
