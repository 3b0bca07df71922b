#include "health.hpp"

#include <string>
#include <string_view>
#include <vector>

#include "api/health.hpp"
#include "api/text.hpp"

namespace ckpt::python {
namespace {

nb::object reading_of(const GpuReading& gpu) {
  nb::object processes = nb::none();
  if (gpu.processes) {
    nb::list list;
    for (const GpuProcess& it : *gpu.processes)
      list.append(python_type("GpuProcess")(it.pid, it.memory_used));
    processes = list;
  }
  return python_type("GpuReading")(gpu.index, gpu.name, gpu.uuid, gpu.memory_total, gpu.memory_used, gpu.load,
                                   gpu.temperature, gpu.thermal_slowdown, gpu.ecc_errors, processes);
}

nb::object read_health(const nb::bytes& directory) {
  const HealthReport report =
      LogBuffer().call([path = to_path(directory)] { return ckpt::read_health(path); });
  nb::list gpus;
  for (const GpuReading& gpu : report.gpus) gpus.append(reading_of(gpu));
  const HostReading& it = report.host;
  const nb::object host = python_type("HostReading")(it.memory_total, it.memory_used, it.memory_available,
                                                     it.cgroup_limit, it.cgroup_used, it.disk_free);
  return python_type("HealthReport")(gpus, to_str(report.no_gpu_reason), host, report.gpu_memory_total,
                                     report.gpu_memory_used, report.gpu_mean_load, to_str(report.summary()));
}

}  // namespace

HealthOptions to_health_options(const nb::dict& settings) {
  HealthOptions options;
  for (const auto& [key, value] : settings) {
    const std::string name = from_str(nb::str(key));
    std::string known;
    bool found = false;
    const auto take = [&, given = value](std::string_view field_name, auto& field) {
      known += fmt::format("{}{}", known.empty() ? "" : ", ", field_name);
      if (field_name != name) return;
      found = true;
      if (!nb::try_cast(given, field))
        internal::fail(ErrorCode::invalid_argument, "health: {} can't be {}", name,
                       from_str(nb::repr(given)));
    };
    take("enabled", options.enabled);
    take("memory_threshold", options.memory_threshold);
    take("memory_hysteresis", options.memory_hysteresis);
    take("cooldown_seconds", options.cooldown_seconds);
    take("cooldown_steps", options.cooldown_steps);
    take("trend_steps", options.trend_steps);
    take("retry_steps", options.retry_steps);
    take("shrink_micro_batch", options.shrink_micro_batch);
    take("memory_interval_seconds", options.memory_interval_seconds);
    take("probe_interval_seconds", options.probe_interval_seconds);
    take("max_temperature", options.max_temperature);
    take("pause_increment_seconds", options.pause_increment_seconds);
    take("max_pause_seconds", options.max_pause_seconds);
    take("signals", options.signals);
    if (!found)
      internal::fail(ErrorCode::invalid_argument, "health has no setting '{}'; the settings are {}", name,
                     known);
  }
  return options;
}

void bind_health(nb::module_& module) {
  module.def("read_health", &read_health);
  module.def("out_of_memory_line", [](const nb::str& message) -> nb::object {
    const std::string text = from_str(message);
    return internal::says_out_of_memory(text)
               ? nb::object(to_str(std::string(internal::out_of_memory_line(text))))
               : nb::none();
  });
  module.def("leave_signals_to", &internal::leave_signals_to);
  // A second SignalWatch puts our handler in front of any that has replaced it. The handler stays there after
  // this watch is destroyed.
  module.def("reclaim_signals",
             [](const std::vector<int>& signals) { const internal::SignalWatch watch(signals); });
}

}  // namespace ckpt::python
