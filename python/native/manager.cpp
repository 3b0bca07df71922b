#include <unistd.h>

#include "hooks.hpp"
#include "manager/save_once.hpp"
#include "tree.hpp"

namespace ckpt::python {
namespace {

using Measures = std::pair<std::optional<double>, Metrics>;

Options to_options(const nb::dict& settings, Mailbox& mailbox) {
  Options options{.log = mailbox.logger()};
  const auto take = [&]<typename T>(const char* name, T& field) {
    if (settings.contains(name) && !nb::try_cast(settings[name], field)) {
      throw Error(ErrorCode::invalid_argument,
                  std::string("the option ") + name + " can't be " + from_str(nb::repr(settings[name])));
    }
  };
  take("every", options.every);
  take("every_epochs", options.every_epochs);
  take("every_seconds", options.every_seconds);
  take("micro_batch_size", options.micro_batch_size);
  take("async_", options.async);
  take("max_staging_bytes", options.max_staging_bytes);
  take("threads", options.threads);
  options.retention = to_retention(nb::cast<SettingTexts>(settings["retention"]));
  options.config = to_value(settings["config"]);
  if (settings.contains("health")) options.health = to_health_options(nb::cast<nb::dict>(settings["health"]));
  if (settings.contains("runtime")) options.runtime = runtime_of(settings["runtime"]);
  return options;
}

// A Manager that Python can't misuse: from two threads, from within its own callbacks, or in a forked child.
class Trainer {
 public:
  Trainer(const nb::bytes& directory, const nb::dict& settings) {
    const Options options = to_options(settings, mailbox_);
    signals = options.health.signals;
    manager_ = mailbox_.call([&, path = to_path(directory)] { return Manager(path, options); });
  }

  template <typename Action>
  auto ask(Action action) {
    if (getpid() != pid_)
      throw Error(ErrorCode::invalid_state, "a Manager can't be used in a forked process");
    if (!manager_) throw Error(ErrorCode::invalid_state, "this Manager is closed");
    if (std::exchange(busy_, true))
      throw Error(ErrorCode::invalid_state, "this Manager is in the middle of another call");
    const std::shared_ptr<void> afterwards(nullptr, [this](void*) { busy_ = false; });
    return mailbox_.call([&] { return action(*manager_); });
  }

  template <typename Action>
  void tell(Action action) {
    ask([&](Manager& manager) { return action(manager), true; });
  }

  bool is_open() const { return manager_ && getpid() == pid_; }

  // Waits for the save under way, takes none, and lets go of the store.
  void release() {
    if (is_open() && !busy_) tell([&](Manager& /*manager*/) { manager_.reset(); });
  }

  std::int64_t micro_batch_size() {
    if (busy_) return manager_ ? manager_->micro_batch_size() : 0;
    return ask([](Manager& manager) { return manager.micro_batch_size(); });
  }

  std::vector<int> signals;

 private:
  Mailbox mailbox_;
  std::optional<Manager> manager_;
  pid_t pid_ = getpid();
  bool busy_ = false;  // guarded by the GIL
};

nb::object after_step(Trainer& trainer, const Counts& at, nb::object measure) {
  const StepInfo info{.complete = [measure = hold(std::move(measure))](StepInfo& it) {
    std::tie(it.loss, it.metrics) = call_python([&] { return nb::cast<Measures>((*measure)()); });
  }};
  const Advice advice = trainer.ask([&](Manager& it) { return it.after_step(to_progress(at), info); });
  return nb::make_tuple(advice.stop, advice.saved, advice.micro_batch_size);
}

Counts resume(Trainer& trainer, bool required, const nb::bytes& init_from, std::vector<std::string> only,
              std::vector<std::string> skip, bool accept_unhealthy) {
  const ResumeOptions options{required, to_path(init_from), std::move(only), std::move(skip),
                              accept_unhealthy};
  const Progress at = trainer.ask([&](Manager& it) { return it.resume(options); });
  return {at.step, at.epoch, at.batch_index, at.samples, at.epoch_samples};
}

void run_micro_batches(Trainer& trainer, const Counts& at, std::int64_t batch_size, nb::handle pass) {
  trainer.tell([&](Manager& it) {
    it.run_micro_batches(to_progress(at), batch_size, [&](const MicroBatch& part) {
      call_python([&] { pass(part.begin, part.size, part.weight); });
      return 0.0;  // the package sums the losses, which may be on a device
    });
  });
}

nb::object save_once(const nb::bytes& directory, nb::handle state, const Counts& at, bool major,
                     const Measures& measures, const nb::dict& settings) {
  Mailbox mailbox;
  const Options options = to_options(settings, mailbox);
  const Value tree = to_value(state);
  const Metadata metadata{.at = to_progress(at),
                          .loss = measures.first,
                          .metrics = measures.second,
                          .kind = major ? Kind::major : Kind::minor,
                          .reason = "manual"};
  return to_python(mailbox.call([&, path = to_path(directory)] {
    return internal::save_once(path, options, tree.as<Map>(), metadata);
  }));
}

}  // namespace

void bind_manager(nb::module_& module) {
  nb::class_<Trainer>(module, "Manager")
      .def(nb::init<const nb::bytes&, const nb::dict&>())
      .def_ro("signals", &Trainer::signals)
      .def("is_open", &Trainer::is_open)
      .def("release", &Trainer::release)
      .def("micro_batch_size", &Trainer::micro_batch_size)
      .def("resume", &resume)
      .def("after_step", &after_step)
      .def("run_micro_batches", &run_micro_batches)
      .def("track",
           [](Trainer& trainer, const std::string& name, nb::object hooks) {
             const auto state = stateful_of(std::move(hooks));
             trainer.tell([&](Manager& it) { it.track(name, state); });
           })
      .def("stored_config",
           [](Trainer& trainer) {
             return to_python(trainer.ask([](Manager& it) { return it.stored_config(); }));
           })
      .def("start_epoch",
           [](Trainer& trainer, const Counts& at) {
             trainer.tell([&](Manager& it) { it.start_epoch(to_progress(at)); });
           })
      .def("save",
           [](Trainer& trainer, const Counts& at, bool major, const Measures& measures) {
             trainer.tell(
                 [&](Manager& it) { it.save(to_progress(at), {major, measures.first, measures.second}); });
           })
      .def("record",
           [](Trainer& trainer, const Counts& at, const Metrics& metrics) {
             trainer.tell([&](Manager& it) { it.record(to_progress(at), metrics); });
           })
      .def("wait", [](Trainer& trainer) { trainer.tell([](Manager& it) { it.wait(); }); })
      .def(
          "close",
          [](Trainer& trainer, const std::optional<Counts>& at) {
            trainer.tell([&](Manager& it) { at ? it.close(to_progress(*at)) : it.close(); });
          },
          nb::arg("at").none());

  module.def("save_once", &save_once);
}

}  // namespace ckpt::python
