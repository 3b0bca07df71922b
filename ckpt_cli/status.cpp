#include "api/status.hpp"

#include <fmt/ranges.h>

#include <algorithm>
#include <chrono>
#include <cstdio>
#include <memory>
#include <string>
#include <vector>

#include "api/base.hpp"
#include "api/text.hpp"
#include "command.hpp"
#include "json.hpp"
#include "output.hpp"
#include "prometheus.hpp"

namespace ckpt::cli {
namespace {

// Returns a time in its largest unit, such as "3h".
std::string rounded_duration(std::chrono::seconds time) {
  for (const auto& [unit, seconds] : {std::pair{'d', 86400}, {'h', 3600}, {'m', 60}}) {
    if (time.count() >= std::int64_t{2} * seconds) return fmt::format("{}{}", time.count() / seconds, unit);
  }
  return fmt::format("{}s", time.count());
}

std::chrono::seconds age_of(Timestamp time) {
  return std::max(std::chrono::floor<std::chrono::seconds>(internal::system_time() - time),
                  std::chrono::seconds(0));
}

std::string mirror_text(const RunSummary& run) {
  if (run.mirror.empty()) return "-";
  if (run.mirror_waiting == 0) return "up to date";
  return fmt::format("{} behind, {}", run.mirror_waiting, rounded_duration(run.mirror_lag));
}

std::string note_on(const RunSummary& run) {
  std::vector<std::string> notes;
  if (!run.detail.empty()) notes.push_back(run.detail);
  if (!run.problems.empty()) notes.push_back(run.problems.back());
  if (run.problems.size() > 1) notes.push_back(counted(run.problems.size() - 1, "more problem"));
  return fmt::to_string(fmt::join(notes, "; "));
}

void print_runs(const internal::Overview& overview) {
  const std::vector<RunSummary>& runs = overview.runs;
  if (runs.empty()) return print_line("no run was found");
  Table table({"RUN", "STATE", ">STEP", ">LOSS", ">SAVED", ">SIZE", ">PRUNABLE", "MIRROR", "NOTE"});
  std::uint64_t prunable = 0;
  for (const RunSummary& run : runs) {
    prunable += run.prunable_bytes;
    table.add({run.path, std::string(name_of(run.state)), run.step ? std::to_string(*run.step) : "-",
               run.loss ? fmt::format("{:#.5g}", *run.loss) : "-",
               run.last_checkpoint ? rounded_duration(age_of(*run.last_checkpoint)) + " ago" : "-",
               format_size(run.bytes), format_size(run.prunable_bytes), mirror_text(run), note_on(run)});
  }
  table.print();
  std::vector<std::string> states;
  for (const RunState state : run_states) {
    if (const auto count = std::ranges::count(runs, state, &RunSummary::state); count > 0)
      states.push_back(fmt::format("{} {}", count, name_of(state)));
  }
  print_line(fmt::format("{}: {}; {} on disk, of which a prune would free {}", counted(runs.size(), "run"),
                         fmt::join(states, ", "), format_size(overview.bytes), format_size(prunable)));
}

Json summary_json(const RunSummary& run) {
  const auto if_mirrored = [&](const auto& value) { return run.mirror.empty() ? Json() : Json(value); };
  const auto& saved = run.last_checkpoint;
  return {{"path", run.path.native()},
          {"state", name_of(run.state)},
          {"detail", run.detail.empty() ? Json() : Json(run.detail)},
          {"step", or_null(run.step)},
          {"loss", run.loss ? internal::number_to_json(*run.loss) : Json()},
          {"last_checkpoint", saved ? Json(internal::format_timestamp(*saved)) : Json()},
          {"bytes", run.bytes},
          {"prunable_bytes", run.prunable_bytes},
          {"mirror", if_mirrored(run.mirror)},
          {"mirror_waiting", if_mirrored(run.mirror_waiting)},
          {"mirror_lag_seconds", if_mirrored(run.mirror_lag.count())},
          {"problems", run.problems},
          {"needs_attention", run.needs_attention}};
}

class StatusCommand final : public Command {
 public:
  Help declare(Arguments& arguments) override {
    arguments.required("ROOT", roots_, "A folder to search for runs, at any depth");
    arguments.option(
        "--stall-timeout", "TIME",
        "Report a run as stalled if its trainer has made no progress for this long (default: 30m)",
        [this](const std::string& text) {
          stall_timeout_ =
              std::chrono::ceil<std::chrono::seconds>(std::chrono::duration<double>(parse_seconds(text)));
        });
    arguments.flag("--check", check_, "Exit with 5 if a run needs attention");
    arguments.flag("--prometheus", prometheus_,
                   "Print Prometheus metrics, for node_exporter's textfile collector");
    arguments.json(json_);
    return {.name = "status",
            .summary = "Show the state of every run under a folder, one row each",
            .usage = {"ROOT... [OPTIONS]"},
            .details =
                "A run is running, stalled, finished, stopped, crashed or diverged. It needs attention if it "
                "has stalled, crashed or diverged, or has a problem such as a damaged checkpoint.",
            .examples = {"ckpt status runs", "ckpt status runs --check --stall-timeout 10m",
                         "ckpt status runs --prometheus"}};
  }

  Exit run() override {
    if (json_ && prometheus_)
      internal::fail(ErrorCode::invalid_argument, "give either --json or --prometheus");
    const internal::Overview overview = internal::overview_of({roots_.begin(), roots_.end()}, stall_timeout_);
    if (prometheus_) {
      std::fputs(prometheus_text(overview).c_str(), stdout);
    } else if (json_) {
      Json rows = Json::array();
      for (const RunSummary& run : overview.runs) rows.push_back(summary_json(run));
      print_json(rows);
    } else if (!overview.runs.empty() || overview.errors.empty()) {
      print_runs(overview);
    }
    for (const std::string& error : overview.errors) print_error(error);
    // These lines go to stderr, so that cron mails them even if stdout is discarded.
    bool has_failed = false;
    for (const RunSummary& run : overview.runs) {
      if (!check_ || !run.needs_attention) continue;
      has_failed = true;
      const std::string note = note_on(run);
      print_error(fmt::format("{} needs attention: {}{}{}", run.path.native(), name_of(run.state),
                              note.empty() ? "" : "; ", note));
    }
    return has_failed ? Exit::check_failed : overview.errors.empty() ? Exit::done : Exit::failed;
  }

 private:
  std::vector<std::string> roots_;
  std::chrono::seconds stall_timeout_ = internal::default_stall_timeout;
  bool check_ = false;
  bool prometheus_ = false;
  bool json_ = false;
};

}  // namespace

void add_status(Commands& commands) { commands.push_back(std::make_unique<StatusCommand>()); }

}  // namespace ckpt::cli
