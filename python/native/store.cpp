#include "store.hpp"

#include <functional>
#include <optional>
#include <utility>
#include <vector>

#include "api/events.hpp"
#include "api/export.hpp"
#include "api/follow.hpp"
#include "api/json.hpp"
#include "api/settings.hpp"
#include "ckpt/convert.hpp"
#include "tree.hpp"

namespace ckpt::python {
namespace {

using namespace nb::literals;

// Owns a Store for Python, and runs its methods without the GIL.
struct StoreHandle {
  StoreHandle(const nb::bytes& path, const std::string& pattern)
      : store(log_buffer.call(
            [&, directory = to_path(path)] { return Store(directory, log_buffer.logger(), pattern); })) {}

  template <typename Action>
  auto call(Action action) {
    return log_buffer.call([&] { return action(store); });
  }

  LogBuffer log_buffer;
  Store store;
};

nb::object optional_str(const std::string& text) {
  return text.empty() ? nb::none() : nb::object(to_str(text));
}

nb::object result_of(const CheckpointInfo& info) { return to_python(info); }

nb::list result_of(const std::vector<CheckpointInfo>& infos) {
  nb::list list;
  for (const CheckpointInfo& info : infos) list.append(result_of(info));
  return list;
}

nb::list result_of(const std::vector<std::string>& lines) {
  nb::list list;
  for (const std::string& line : lines) list.append(to_str(line));
  return list;
}

nb::object result_of(const PruneReport& report) {
  nb::list decisions;
  for (const auto& [checkpoint, keep, reason] : report.decisions)
    decisions.append(python_type("PruneDecision")(result_of(checkpoint), keep, to_str(reason)));
  return python_type("PruneReport")(decisions, report.freed_bytes, result_of(report.warnings),
                                    result_of(report.errors));
}

nb::object result_of(const RollbackReport& report) {
  return python_type("RollbackReport")(result_of(report.latest), result_of(report.abandoned),
                                       result_of(report.revived), optional_str(report.reason));
}

// Counts become Python ints, and other settings become text in the form that ckpt.toml uses.
nb::object result_of(const Retention& policy) {
  nb::dict settings;
  for (const auto& [name, text] : internal::to_settings(policy)) {
    const bool is_count = internal::setting_named(name).value_name == "N";
    settings[name.c_str()] = is_count ? nb::cast(std::stoll(text)) : nb::object(to_str(text));
  }
  return settings;
}

nb::object result_of(const RunSummary& run) {
  const auto if_mirrored = [&](std::int64_t count) {
    return run.mirror.empty() ? nb::none() : nb::cast(count);
  };
  return python_type("RunSummary")(
      "path"_a = from_path(run.path), "state"_a = name_of(run.state), "detail"_a = optional_str(run.detail),
      "step"_a = run.step, "loss"_a = run.loss,
      "last_checkpoint"_a = run.last_checkpoint
                                ? python_type("utc_time")(run.last_checkpoint->time_since_epoch().count())
                                : nb::none(),
      "bytes"_a = run.bytes, "prunable_bytes"_a = run.prunable_bytes, "mirror"_a = optional_str(run.mirror),
      "mirror_waiting"_a = if_mirrored(run.mirror_waiting),
      "mirror_lag_seconds"_a = if_mirrored(run.mirror_lag.count()), "problems"_a = result_of(run.problems),
      "needs_attention"_a = run.needs_attention);
}

nb::list find_runs(const nb::bytes& root) {
  LogBuffer log_buffer;
  nb::list paths;
  for (const auto& path :
       log_buffer.call([&, top = to_path(root)] { return Store::find_runs(top, log_buffer.logger()); }))
    paths.append(from_path(path));
  return paths;
}

std::uint64_t export_ref(StoreHandle& self, const std::string& ref, const nb::bytes& path,
                         std::vector<std::string> only, const std::optional<std::string>& dtype, bool force,
                         std::optional<std::uint64_t> max_shard_bytes) {
  const ExportOptions options{.only = std::move(only),
                              .dtype = dtype ? std::optional(internal::parse_dtype(*dtype)) : std::nullopt,
                              .force = force,
                              .log = self.log_buffer.logger(),
                              .max_shard_bytes = max_shard_bytes};
  std::filesystem::path target = to_path(path);
  // A pathlib.Path drops the slash that marks a folder.
  if (!internal::names_export_file(target)) target /= "";
  return self.call([&](Store& store) { return export_checkpoint(store.open(ref), target, options); });
}

void bind_follower(nb::module_& module) {
  using internal::Follower;
  nb::class_<Follower>(module, "Follower")
      .def("has_ended", &Follower::has_ended)
      .def("pause_seconds", &Follower::pause_seconds);
}

void bind_event_reader(nb::module_& module) {
  using internal::EventReader;
  nb::class_<EventReader>(module, "EventReader")
      .def("__init__",
           [](EventReader* self, const nb::bytes& directory) {
             new (self) EventReader(internal::follow_events(to_path(directory)));
           })
      .def("next", [](EventReader& it) { return internal::dump(it.next(), -1); });
}

void bind_checkpoint(nb::module_& module) {
  nb::class_<Checkpoint>(module, "Checkpoint")
      .def("info", [](const Checkpoint& it) { return to_python(it.info()); })
      .def("state", [](const Checkpoint& it) { return to_python(Value(it.state())); })
      .def("config", [](const Checkpoint& it) { return to_python(it.config()); })
      .def("read_into", [](const Checkpoint& it, const nb::list& pairs) {
        const Value tree = to_value(pairs);
        std::vector<std::pair<SavedTensor, TensorView>> reads;
        for (const Value& pair : tree.as<List>()) {
          const List& items = pair.as<Tuple>().items;
          reads.emplace_back(items.at(0).as<SavedTensor>(), items.at(1).as<TensorView>());
        }
        const nb::gil_scoped_release no_gil;
        it.read_into(reads);
      });
}

// Wraps a method of Store, and converts its result to the Python package's types.
template <typename... Args, typename Method>
auto forward(Method method) {
  return [method](StoreHandle& self, Args... args) {
    return result_of(self.call([&](Store& store) { return std::invoke(method, store, args...); }));
  };
}

}  // namespace

Retention to_retention(const SettingTexts& texts) {
  return internal::from_settings({texts.begin(), texts.end()});
}

nb::object to_python(const CheckpointInfo& info) {
  nb::dict fields;
  if (info.metadata) {
    const Metadata& it = *info.metadata;
    nb::dict metrics;
    for (const auto& [name, value] : it.metrics) metrics[to_str(name)] = value;
    fields["epoch"] = it.at.epoch;
    fields["batch_index"] = it.at.batch_index;
    fields["samples"] = it.at.samples;
    fields["world_size"] = it.at.world_size;
    fields["loss"] = nb::cast(it.loss);
    fields["metrics"] = metrics;
    fields["timestamp"] = python_type("utc_time")(it.timestamp.time_since_epoch().count());
    fields["kind"] = name_of(it.kind);
    fields["reason"] = to_str(it.reason);
    fields["finite"] = it.finite;
    fields["suspect"] = optional_str(it.suspect);
  }
  for (const std::string& name : info.unknown) {
    if (name != "step") fields[name.c_str()] = nb::none();
  }
  fields["format"] = info.format;
  fields["series"] = optional_str(info.series);
  return python_type("CheckpointInfo")(
      "id"_a = to_str(info.id), "path"_a = from_path(info.path), "step"_a = info.step,
      "status"_a = name_of(info.status), "problem"_a = optional_str(info.problem),
      "parent"_a = optional_str(info.parent), "bytes"_a = info.bytes, "shared_bytes"_a = info.shared_bytes,
      "tensor_bytes"_a = info.tensor_bytes, "live"_a = info.live, "pinned"_a = info.pinned,
      "copied_in"_a = info.copied_in, "mirrored"_a = info.mirrored, **fields);
}

void bind_store(nb::module_& module) {
  bind_checkpoint(module);
  bind_event_reader(module);
  bind_follower(module);
  module.def("find_runs", &find_runs);
  using Ref = const std::string&;
  const auto prune = [](Store& store, const SettingTexts& overrides, bool dry_run) {
    return store.prune({to_retention(overrides), dry_run});
  };
  const auto set_policy = [](Store& store, const SettingTexts& changes,
                             const std::vector<std::string>& unset) {
    return store.set_policy(to_retention(changes), unset);
  };
  const auto summary = [](Store& store, std::optional<std::int64_t> stall_seconds) {
    return stall_seconds ? store.summary(std::chrono::seconds(*stall_seconds)) : store.summary();
  };
  const auto follow = [](StoreHandle& self, std::optional<std::int64_t> after, double wait_seconds) {
    return self.call([&](Store& store) { return internal::follower_of(store, {after, wait_seconds}); });
  };
  const auto fork = [](StoreHandle& self, Ref ref, const nb::bytes& directory) {
    return result_of(
        self.call([&, path = to_path(directory)](Store& store) { return store.fork(ref, path); }));
  };
  nb::class_<StoreHandle>(module, "Store")
      .def(nb::init<const nb::bytes&, const std::string&>())
      .def("directory", [](const StoreHandle& self) { return from_path(self.store.directory()); })
      .def("open", [](StoreHandle& self,
                      Ref ref) { return self.call([&](Store& store) { return store.open(ref); }); })
      .def("summary", forward<std::optional<std::int64_t>>(summary), nb::arg("stall_seconds").none())
      .def("follow", follow, nb::arg("after").none(), nb::arg("wait_seconds"))
      .def("poll",
           [](StoreHandle& self, internal::Follower& it) {
             return self.call([&](Store& /*store*/) { return it.poll(); });
           })
      .def("fork", fork)
      .def("export", &export_ref, "ref"_a, "path"_a, "only"_a, "dtype"_a.none(), "force"_a,
           "max_shard_bytes"_a.none())
      .def("list", forward<bool>(&Store::list))
      .def("find", forward<Ref>(&Store::find))
      .def("verify", forward<const std::optional<std::string>&>(&Store::verify), nb::arg("ref").none())
      .def("prune", forward<const SettingTexts&, bool>(prune))
      .def("rollback", forward<Ref, bool>(&Store::rollback))
      .def("rollback_before_spike", forward<bool>(&Store::rollback_before_spike))
      .def("undo_rollback", forward<bool>(&Store::undo_rollback))
      .def("policy", forward<>(&Store::policy))
      .def("set_policy", forward<const SettingTexts&, const std::vector<std::string>&>(set_policy))
      .def("pin", forward<Ref>(&Store::pin))
      .def("unpin", forward<Ref>(&Store::unpin))
      .def("record", forward<Ref, const Metrics&>(&Store::record));
}

}  // namespace ckpt::python
