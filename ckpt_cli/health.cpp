#include "ckpt/health.hpp"

#include <algorithm>
#include <chrono>
#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <thread>
#include <vector>

#include "api/base.hpp"
#include "api/files.hpp"
#include "api/health.hpp"
#include "api/text.hpp"
#include "command.hpp"
#include "json.hpp"
#include "output.hpp"

namespace ckpt::cli {

using namespace internal;

namespace {

Json gpu_json(const GpuReading& gpu) {
  Json processes = gpu.processes ? Json::array() : Json();
  for (const GpuProcess& process : gpu.processes.value_or(std::vector<GpuProcess>{})) {
    processes.push_back({{"pid", process.pid}, {"memory_used", or_null(process.memory_used)}});
  }
  return {{"index", gpu.index},
          {"name", or_null(gpu.name)},
          {"uuid", or_null(gpu.uuid)},
          {"memory_total", or_null(gpu.memory_total)},
          {"memory_used", or_null(gpu.memory_used)},
          {"load", or_null(gpu.load)},
          {"temperature", or_null(gpu.temperature)},
          {"thermal_slowdown", or_null(gpu.thermal_slowdown)},
          {"ecc_errors", or_null(gpu.ecc_errors)},
          {"processes", processes}};
}

Json health_json(const HealthReport& report, const std::vector<std::string>& problems) {
  Json gpus = Json::array();
  for (const GpuReading& gpu : report.gpus) gpus.push_back(gpu_json(gpu));
  const HostReading& host = report.host;
  return {{"timestamp", format_timestamp(system_time())},
          {"gpus", gpus},
          {"no_gpu_reason", report.gpus.empty() ? Json(report.no_gpu_reason) : Json()},
          {"gpu_memory_total", or_null(report.gpu_memory_total)},
          {"gpu_memory_used", or_null(report.gpu_memory_used)},
          {"gpu_mean_load", or_null(report.gpu_mean_load)},
          {"host",
           {{"memory_total", or_null(host.memory_total)},
            {"memory_used", or_null(host.memory_used)},
            {"memory_available", or_null(host.memory_available)},
            {"cgroup_limit", or_null(host.cgroup_limit)},
            {"cgroup_used", or_null(host.cgroup_used)},
            {"disk_free", or_null(host.disk_free)}}},
          {"summary", report.summary()},
          {"problems", problems}};
}

template <typename T, typename Format>
std::string shown(const std::optional<T>& value, Format format) {
  return value ? std::string(format(*value)) : "unknown";
}

std::string process_list(const std::vector<GpuProcess>& processes) {
  std::string text;
  for (const GpuProcess& process : processes) {
    text += fmt::format("{}{} ({})", text.empty() ? "" : ", ", process.pid,
                        shown(process.memory_used, format_size));
  }
  return text.empty() ? "none" : text;
}

void print_health(const HealthReport& report) {
  Table table({">GPU", "NAME", ">USED", ">TOTAL", ">LOAD", ">TEMP", "SLOWED", ">ECC", "UUID", "PROCESSES"});
  for (const GpuReading& gpu : report.gpus) {
    table.add({std::to_string(gpu.index), gpu.name.value_or("unknown"), shown(gpu.memory_used, format_size),
               shown(gpu.memory_total, format_size),
               shown(gpu.load, [](double load) { return fmt::format("{:.0f}%", 100 * load); }),
               shown(gpu.temperature, [](double degrees) { return fmt::format("{:.0f} C", degrees); }),
               shown(gpu.thermal_slowdown, [](bool slowed) { return slowed ? "yes" : "no"; }),
               shown(gpu.ecc_errors, [](std::uint64_t count) { return std::to_string(count); }),
               gpu.uuid.value_or("unknown"), shown(gpu.processes, process_list)});
  }
  if (report.gpus.empty()) {
    print_line("no GPU: " + report.no_gpu_reason);
  } else {
    table.print();
  }
  print_line(report.summary());
}

double parse_fraction(std::string_view text) {
  const bool has_sign = text.ends_with('%');
  const double number = parse_number(text.substr(0, text.size() - (has_sign ? 1 : 0)));
  const double fraction = has_sign || number > 1 ? number / 100 : number;
  if (!(fraction >= 0 && fraction <= 1))
    fail(ErrorCode::invalid_argument, "'{}' is not a percentage or a fraction, such as 90% or 0.9", text);
  return fraction;
}

class HealthCommand final : public Command {
 public:
  Help declare(Arguments& arguments) override {
    arguments.optional(
        "DIR", directory_,
        "Report the free space of the disk that holds this directory (default: the current directory)");
    arguments.flag("--check", check_,
                   "Exit with 5 if one of the limits below is exceeded, or if a GPU is slowed by heat or has "
                   "uncorrected ECC errors");
    arguments.option("--max-memory", "PERCENT",
                     "The highest memory use that --check accepts, for each GPU, the RAM and a container's "
                     "limit (default: 90%)",
                     [this](const std::string& text) { limits_.memory = parse_fraction(text); });
    arguments.option(
        "--max-temperature", "CELSIUS", "The highest GPU temperature that --check accepts (default: 85)",
        [this](const std::string& text) { limits_.temperature = static_cast<double>(parse_count(text)); });
    arguments.option("--min-disk", "SIZE",
                     "The least free disk space that --check accepts (default: no limit)",
                     [this](const std::string& text) { limits_.disk_free = parse_size(text); });
    arguments.flag("--watch", watch_,
                   "Keep printing readings, one line each, until Ctrl-C or until --check fails");
    arguments.option("--interval", "TIME", "The time between readings with --watch (default: 2s)",
                     [this](const std::string& text) {
                       interval_ = std::max(parse_duration(text), std::chrono::seconds(1));
                     });
    arguments.json(json_);
    return {.name = "health",
            .summary = "Show this machine's GPUs, memory and free disk space",
            .usage = {"[DIR] [OPTIONS]"},
            .examples = {"ckpt health", "ckpt health --watch --json",
                         "ckpt health runs --check --min-disk 200G"}};
  }

  Exit run() override {
    const Path directory = path_to_read(directory_.value_or("."), Log());
    require_exists(directory);
    for (;; std::this_thread::sleep_for(interval_)) {
      const HealthReport report = read_health(directory);
      const std::vector<std::string> problems = exceeded_limits(report, limits_);
      if (json_) {
        print_json(health_json(report, problems), watch_ ? -1 : 2);
      } else if (watch_) {
        print_line(format_timestamp(system_time()).substr(11, 8) + "  " + report.summary());
      } else {
        print_health(report);
      }
      flush_output();
      if (check_) {
        for (const std::string& unknown : unchecked_readings(report)) print_warning(unknown);
        for (const std::string& problem : problems) print_error(problem);
        if (!problems.empty()) return Exit::check_failed;
      }
      if (!watch_) return Exit::done;
    }
  }

 private:
  std::optional<std::string> directory_;
  HealthLimits limits_;
  std::chrono::seconds interval_{2};
  bool check_ = false;
  bool watch_ = false;
  bool json_ = false;
};

}  // namespace

void add_health(Commands& commands) { commands.push_back(std::make_unique<HealthCommand>()); }

}  // namespace ckpt::cli
