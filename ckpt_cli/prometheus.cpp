#include "prometheus.hpp"

#include <fmt/format.h>

#include <array>
#include <chrono>
#include <cmath>
#include <optional>

#include "api/text.hpp"
#include "command.hpp"

namespace ckpt::cli {
namespace {

struct Gauge {
  const char* name;
  const char* help;
  std::optional<double> (*value)(const RunSummary&);
};

template <typename Number>
std::optional<double> gauge_value(Number number, bool is_known = true) {
  return is_known ? std::optional(static_cast<double>(number)) : std::nullopt;
}

constexpr std::array gauges{
    Gauge{"needs_attention", "1 if the run would fail ckpt status --check.",
          [](const RunSummary& it) { return gauge_value(it.needs_attention); }},
    Gauge{"step", "The step that the run is at, or would resume from.",
          [](const RunSummary& it) { return gauge_value(it.step.value_or(0), it.step.has_value()); }},
    Gauge{"loss", "The loss at the run's current step.", [](const RunSummary& it) { return it.loss; }},
    Gauge{"last_checkpoint_timestamp_seconds", "When the newest checkpoint was saved.",
          [](const RunSummary& it) {
            const auto time =
                std::chrono::floor<std::chrono::seconds>(it.last_checkpoint.value_or(Timestamp{}));
            return gauge_value(time.time_since_epoch().count(), it.last_checkpoint.has_value());
          }},
    Gauge{"size_bytes", "The size of the run's checkpoints on disk.",
          [](const RunSummary& it) { return gauge_value(it.bytes); }},
    Gauge{"prunable_bytes", "What ckpt prune would free.",
          [](const RunSummary& it) { return gauge_value(it.prunable_bytes); }},
    Gauge{"mirror_waiting_checkpoints", "How many checkpoints have yet to arrive in the mirror.",
          [](const RunSummary& it) { return gauge_value(it.mirror_waiting, !it.mirror.empty()); }},
    Gauge{"mirror_lag_seconds", "The age of the oldest checkpoint that has yet to arrive in the mirror.",
          [](const RunSummary& it) { return gauge_value(it.mirror_lag.count(), !it.mirror.empty()); }}};

// A label must be UTF-8, and two paths must never get the same one. So a path's own backslashes are doubled
// before other bytes become escapes.
std::string path_label(const RunSummary& run) {
  const auto with_backslashes = [](std::string_view text, std::string_view before) {
    std::string result;
    for (const char character : text)
      result.append(before.find(character) == std::string_view::npos ? "" : "\\").append(1, character);
    return result;
  };
  const std::string& path = run.path.native();
  const bool has_escapes =
      internal::escape_for_terminal(path) != path || path.find("\\x") != std::string::npos;
  return with_backslashes(has_escapes ? internal::escape_for_terminal(with_backslashes(path, "\\")) : path,
                          "\\\"");
}

std::string sample_text(double value) {
  if (std::isfinite(value)) return fmt::format("{}", value);
  return std::isnan(value) ? "NaN" : value > 0 ? "+Inf" : "-Inf";
}

}  // namespace

std::string prometheus_text(const internal::Overview& overview) {
  std::string text;
  const auto add_heading = [&](std::string_view name, std::string_view help) {
    text += fmt::format("# HELP ckpt_{0} {1}\n# TYPE ckpt_{0} gauge\n", name, help);
  };
  std::vector<std::string> labels;
  labels.reserve(overview.runs.size());
  add_heading("run_state", "1 for the state that the run is in.");
  for (const RunSummary& run : overview.runs) {
    const std::string& label = labels.emplace_back(path_label(run));
    for (const RunState state : run_states)
      text += fmt::format("ckpt_run_state{{path=\"{}\",state=\"{}\"}} {:d}\n", label, name_of(state),
                          run.state == state);
  }
  for (const Gauge& gauge : gauges) {
    add_heading(fmt::format("run_{}", gauge.name), gauge.help);
    for (std::size_t position = 0; position < labels.size(); ++position) {
      if (const auto value = gauge.value(overview.runs[position]))
        text +=
            fmt::format("ckpt_run_{}{{path=\"{}\"}} {}\n", gauge.name, labels[position], sample_text(*value));
    }
  }
  add_heading("status_errors", "How many folders or runs could not be read.");
  return text + fmt::format("ckpt_status_errors {}\n", overview.errors.size());
}

}  // namespace ckpt::cli
