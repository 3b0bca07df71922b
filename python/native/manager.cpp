#include "manager.hpp"

#include <unistd.h>

#include <array>
#include <cstdint>
#include <cstdlib>
#include <optional>
#include <string>
#include <tuple>
#include <utility>
#include <vector>

#include "api/access.hpp"
#include "api/base.hpp"
#include "api/health.hpp"
#include "api/launchers.hpp"
#include "api/saves.hpp"
#include "api/side_faults.hpp"
#include "hooks.hpp"
#include "options.hpp"
#include "tree.hpp"

namespace ckpt::python {
namespace {

// Owns a Manager for Python, and refuses calls from a second thread, from within the Manager's own callbacks,
// or in a forked child.
//
// Invariant: `busy_` is set for the whole of each call(), so only one is under way at a time.
class ManagerHandle {
 public:
  ManagerHandle(const nb::bytes& directory, const nb::dict& settings) {
    const Options options = to_options(settings, log_buffer_);
    signals = options.health.signals;
    manager_ = log_buffer_.call([&, path = to_path(directory)] { return Manager(path, options); });
    watch_.emplace(signals);
  }

  template <typename Action>
  auto call(Action action) {
    if (getpid() != pid_)
      throw Error(ErrorCode::invalid_state, "a Manager can't be used in a forked process");
    if (!manager_) throw Error(ErrorCode::invalid_state, "this Manager is closed");
    if (std::exchange(busy_, true))
      throw Error(ErrorCode::invalid_state,
                  "this Manager is in the middle of another call; use it from one thread, and not from its "
                  "own callbacks");
    const internal::ScopeExit end_call([this] { busy_ = false; });
    return log_buffer_.call([&] { return action(*manager_); });
  }

  bool is_open() const { return manager_ && getpid() == pid_; }

  // Waits for the save under way, starts no new one, and releases the store.
  void release() {
    if (is_open() && !busy_) call([&](Manager& /*manager*/) { manager_.reset(); });
  }

  bool has_unanswered_signal() const { return watch_ && getpid() == pid_ && watch_->unanswered(); }

  void note_stop() {
    if (watch_) watch_->note_stop();
  }

  // After release(), this ends the process if a signal is unanswered and no other Manager is open.
  void release_signals() {
    if (!manager_ && getpid() == pid_) watch_.reset();
  }

  // Every optimizer's step calls this, even within the tuner or after close(), so it does nothing in those
  // cases.
  void before_update() {
    if (is_open() && !busy_) call([](Manager& manager) { manager.before_update(); });
  }

  std::int64_t micro_batch_size() {
    if (busy_) return manager_ ? manager_->micro_batch_size() : 0;
    return call([](Manager& manager) { return manager.micro_batch_size(); });
  }

  std::vector<int> signals;

 private:
  // This outlives the Manager, so that Python can flush its output before a signal is raised again.
  std::optional<internal::SignalWatch> watch_;
  LogBuffer log_buffer_;
  std::optional<Manager> manager_;
  pid_t pid_ = getpid();
  bool busy_ = false;  // The GIL guards this.
};

Counts counts_of(const Progress& at) {
  return {at.step, at.epoch, at.batch_index, at.samples, at.epoch_samples, at.world_size, at.rank};
}

std::optional<Counts> counts_if_any(const std::optional<Progress>& at) {
  return at ? std::optional(counts_of(*at)) : std::nullopt;
}

nb::object end_step(ManagerHandle& self, const Counts& at, nb::object measure) {
  const StepInfo info{.complete = [measure = make_ref(std::move(measure))](StepInfo& it) {
    std::tie(it.loss, it.metrics) = call_python([&] { return nb::cast<LossAndMetrics>((*measure)()); });
  }};
  const auto [advice, is_rewind_due] =
      self.call([&](Manager& it) { return internal::Access::end_step(it, to_progress(at), info); });
  return nb::make_tuple(advice.stop, advice.saved, advice.micro_batch_size, counts_if_any(advice.at),
                        is_rewind_due);
}

Counts resume(ManagerHandle& self, bool required, const nb::bytes& init_from, std::vector<std::string> only,
              std::vector<std::string> skip, bool accept_unhealthy, std::vector<std::string> allow_missing) {
  const ResumeOptions options{required,        to_path(init_from), std::move(only),
                              std::move(skip), accept_unhealthy,   std::move(allow_missing)};
  return counts_of(self.call([&](Manager& it) { return it.resume(options); }));
}

void run_micro_batches(ManagerHandle& self, const Counts& at, std::int64_t batch_size, nb::handle pass) {
  self.call([&](Manager& it) {
    it.run_micro_batches(to_progress(at), batch_size, [&](const MicroBatch& part) {
      call_python([&] { pass(part.begin, part.size, part.weight); });
      return 0.0;  // The Python package sums the losses itself, because they may be on a device.
    });
  });
}

std::int64_t tune_batch_size(ManagerHandle& self, nb::handle step, const std::array<std::int64_t, 3>& counts,
                             const std::array<double, 3>& limits, bool again) {
  const TuneOptions options{counts[0], counts[1], counts[2], limits[0], limits[1], limits[2], again};
  return self.call([&](Manager& it) {
    return it.tune_batch_size([&](std::int64_t size) { call_python([&] { step(size); }); }, options);
  });
}

internal::Environment join_srun_tasks(const nb::bytes& directory, std::optional<double> timeout_seconds) {
  // Nothing is logged, because the Manager will say the same about this path.
  const internal::Context context =
      internal::context_for(to_path(directory), [](LogLevel, std::string_view) {});
  const nb::gil_scoped_release unlocked;
  return internal::join_srun_tasks(context, timeout_seconds.value_or(Options().rank_timeout_seconds));
}

// KeyboardInterrupt and SystemExit do not derive from Exception.
bool is_interrupt(const std::exception& error) {
  const auto* raised = dynamic_cast<const nb::python_error*>(&error);
  if (!raised) return false;
  const nb::gil_scoped_acquire gil;
  return !raised->matches(PyExc_Exception);
}

void bind_rewinds(nb::class_<ManagerHandle>& manager) {
  manager.def("order_rewind", [](ManagerHandle& self) { self.call(internal::Access::order_rewind); })
      .def("rewind",
           [](ManagerHandle& self, bool again) {
             return counts_of(self.call([&](Manager& it) { return internal::Access::rewind(it, again); }));
           })
      .def("skipped_from",
           [](ManagerHandle& self) { return counts_if_any(self.call(internal::Access::skipped_from)); })
      .def("skipped_steps", [](ManagerHandle& self) { return self.call(internal::Access::skipped_steps); });
}

}  // namespace

void bind_manager(nb::module_& module) {
  internal::SideFaults::throw_interrupts(is_interrupt);
  internal::set_interrupt_check([] {
    const nb::gil_scoped_acquire gil;
    if (PyErr_CheckSignals() != 0) throw nb::python_error();
  });
  module.def("stack_signal",
             [] { return std::getenv(internal::heartbeat_variable) ? internal::stack_signal() : 0; });
  module.def("note_dropped_batch", [] { ++internal::work_counts().dropped_batches; });
  module.def("join_srun_tasks", &join_srun_tasks, nb::arg("directory"), nb::arg("timeout_seconds").none());
  nb::class_<ManagerHandle> manager(module, "Manager");
  bind_rewinds(manager);
  manager.def(nb::init<const nb::bytes&, const nb::dict&>())
      .def_ro("signals", &ManagerHandle::signals)
      .def("is_open", &ManagerHandle::is_open)
      .def("release", &ManagerHandle::release)
      .def("has_unanswered_signal", &ManagerHandle::has_unanswered_signal)
      .def("note_stop", &ManagerHandle::note_stop)
      .def("release_signals", &ManagerHandle::release_signals)
      .def("micro_batch_size", &ManagerHandle::micro_batch_size)
      .def("before_update", &ManagerHandle::before_update)
      .def("resume", &resume)
      .def("end_step", &end_step)
      .def("run_micro_batches", &run_micro_batches)
      .def("tune_batch_size", &tune_batch_size)
      .def("keeps_best", [](ManagerHandle& self) { return self.call(internal::Access::keeps_best); })
      .def("note_out_of_memory",
           [](ManagerHandle& self, const std::string& cause) {
             self.call([&](Manager& it) { internal::Access::note_out_of_memory(it, cause); });
           })
      .def("note_requested_end", [](ManagerHandle& self) { self.call(internal::Access::note_requested_end); })
      .def("end_hooked_step",
           [](ManagerHandle& self, bool may_skip) {
             self.call([&](Manager& it) { internal::Access::end_hooked_step(it, may_skip); });
           })
      .def("warn_of_unstorable_state",
           [](ManagerHandle& self) { self.call(internal::Access::warn_of_unstorable_state); })
      .def("track",
           [](ManagerHandle& self, const std::string& name, nb::object hooks, bool per_rank) {
             const auto state = stateful_of(std::move(hooks));
             self.call(
                 [&](Manager& it) { it.track(name, state, per_rank ? Scope::per_rank : Scope::replicated); });
           })
      .def("note_changes",
           [](ManagerHandle& self, bool is_mid_step, bool has_other_weights) {
             self.call(
                 [&](Manager& it) { internal::Access::note_changes(it, is_mid_step, has_other_weights); });
           })
      .def("stored_config",
           [](ManagerHandle& self) {
             return to_python(self.call([](Manager& it) { return it.stored_config(); }));
           })
      .def("start_epoch",
           [](ManagerHandle& self, const Counts& at) {
             self.call([&](Manager& it) { it.start_epoch(to_progress(at)); });
           })
      .def("save",
           [](ManagerHandle& self, const Counts& at, bool major, const LossAndMetrics& loss_and_metrics) {
             self.call([&](Manager& it) {
               it.save(to_progress(at), {major, loss_and_metrics.first, loss_and_metrics.second});
             });
           })
      .def("record",
           [](ManagerHandle& self, const Counts& at, const Metrics& metrics) {
             self.call([&](Manager& it) { it.record(to_progress(at), metrics); });
           })
      .def("wait", [](ManagerHandle& self) { self.call([](Manager& it) { it.wait(); }); })
      .def(
          "close",
          [](ManagerHandle& self, const std::optional<Counts>& at) {
            self.call([&](Manager& it) {
              if (at) {
                it.close(to_progress(*at));
              } else {
                it.close();
              }
            });
          },
          nb::arg("at").none());
}

}  // namespace ckpt::python
