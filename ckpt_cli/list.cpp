#include <chrono>
#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "api/mirror.hpp"
#include "api/status.hpp"
#include "api/text.hpp"
#include "command.hpp"
#include "describe.hpp"
#include "json.hpp"
#include "output.hpp"

namespace ckpt::cli {
namespace {

// Returns the metric that ranks the run, unless that is the loss, which has a column in any case.
std::optional<std::string> ranking_metric(const Store& store) {
  try {
    const std::optional<std::string> metric = store.policy().best_metric;
    return metric == "loss" ? std::nullopt : metric;
  } catch (const Error&) {
    return std::nullopt;  // A listing does not need ckpt.toml.
  }
}

void print_table(const Store& store, const std::vector<CheckpointInfo>& infos) {
  const std::optional<internal::MirrorSummary> mirror = internal::mirror_summary(store);
  const std::optional<std::string> metric = ranking_metric(store);
  constexpr int metric_column = 5;
  std::vector<std::string> headings{"ID",   ">STEP", ">EPOCH",      ">BATCH", ">LOSS",
                                    "KIND", ">SIZE", "SAVED (UTC)", "STATUS"};
  if (metric) headings.insert(headings.begin() + metric_column, ">" + internal::escape_for_terminal(*metric));
  Table table(std::move(headings));
  std::uint64_t bytes = 0, shared = 0;
  for (const CheckpointInfo& info : infos) {
    bytes += info.bytes - info.shared_bytes;
    shared += info.shared_bytes;
    const Metadata metadata = info.metadata.value_or(Metadata{});
    const auto known = [&](const auto& value) { return info.metadata ? fmt::to_string(value) : "-"; };
    std::vector<std::string> row{info.id,
                                 count_text(info, "step", info.step),
                                 count_text(info, "epoch", metadata.at.epoch),
                                 count_text(info, "batch_index", metadata.at.batch_index),
                                 metadata.loss ? fmt::format("{:#.5g}", *metadata.loss) : "-",
                                 known(name_of(metadata.kind)),
                                 format_size(info.bytes),
                                 known(short_time(metadata.timestamp)),
                                 status_text(info) + (mirror && info.mirrored ? ", mirrored" : "")};
    if (metric) {
      const auto score = metadata.metrics.find(*metric);
      row.insert(row.begin() + metric_column,
                 score == metadata.metrics.end() ? "-" : fmt::format("{:#.5g}", score->second));
    }
    table.add(std::move(row));
  }
  if (!infos.empty()) table.print();
  print_line(
      fmt::format("{}, {}{}", counted(infos.size(), "checkpoint"), format_size(bytes),
                  shared > 0 ? fmt::format(" on disk; shared files save {}", format_size(shared)) : ""));
  if (!mirror) return;
  std::string line = "mirror: " + mirror->address;
  if (mirror->waiting > 0) line += fmt::format("; {} not uploaded yet", mirror->waiting);
  if (!mirror->only_there.empty()) line += fmt::format("; {} more only there", mirror->only_there.size());
  print_line(line);
}

Exit check_age(const Store& store, std::chrono::seconds max_age) {
  const RunStatus status = store.status();
  if (status.finished) return Exit::done;
  if (!status.last_progress) {
    print_error(
        fmt::format("{} has no checkpoint, and no trainer has started on it", store.directory().native()));
    return Exit::check_failed;
  }
  const auto age =
      std::chrono::floor<Timestamp::duration>(std::chrono::system_clock::now()) - *status.last_progress;
  if (age <= max_age) return Exit::done;
  print_error(fmt::format("{} has stalled: it has not finished, and has saved nothing for {}",
                          store.directory().native(),
                          internal::format_duration(std::chrono::floor<std::chrono::seconds>(age))));
  return Exit::check_failed;
}

class ListCommand final : public Command {
 public:
  Help declare(Arguments& arguments) override {
    arguments.run(run_);
    arguments.flag("-a,--all", all_,
                   "Also list checkpoints that were abandoned by a rollback, are incomplete, or were copied "
                   "in from another run");
    arguments.option("--max-age", "TIME", "Exit with 5 if an unfinished run has saved nothing for this long",
                     [this](const std::string& text) { max_age_ = internal::parse_duration(text); });
    arguments.json(json_);
    return {.name = "list",
            .summary = "List a run's checkpoints, oldest first",
            .usage = {"DIR [OPTIONS]"},
            .examples = {"ckpt list runs/gpt", "ckpt list runs/gpt --all --json",
                         "ckpt list runs/gpt --max-age 2h >/dev/null"}};
  }

  Exit run() override {
    const Store store = run_.store();
    const std::vector<CheckpointInfo> infos = store.list(all_);
    const std::string why = infos.empty() ? internal::why_nothing_is_listed(store) : "";
    if (json_) {
      print_json(to_json(infos));
    } else if (why.empty()) {
      print_table(store, infos);
    }
    if (!why.empty()) print_warning(why);
    return max_age_ ? check_age(store, *max_age_) : Exit::done;
  }

 private:
  RunArguments run_;
  bool all_ = false;
  bool json_ = false;
  std::optional<std::chrono::seconds> max_age_;
};

}  // namespace

void add_list(Commands& commands) { commands.push_back(std::make_unique<ListCommand>()); }

}  // namespace ckpt::cli
