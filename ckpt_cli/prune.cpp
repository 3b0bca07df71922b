#include <algorithm>
#include <filesystem>
#include <memory>
#include <string>
#include <utility>

#include "api/files.hpp"
#include "api/status.hpp"
#include "api/text.hpp"
#include "command.hpp"
#include "json.hpp"
#include "output.hpp"

namespace ckpt::cli {
namespace {

class PruneCommand final : public Command {
 public:
  Help declare(Arguments& arguments) override {
    arguments.run(run_);
    arguments.policy(options_.overrides);
    arguments.dry_run(options_.dry_run);
    arguments.flag("-r,--recursive", recursive_,
                   "Prune every run under DIR that has a ckpt.toml, using that run's own policy");
    arguments.flag("-q,--quiet", quiet_, "Print only warnings and errors");
    arguments.json(json_);
    return {
        .name = "prune",
        .summary = "Delete the checkpoints that the run's policy does not keep",
        .usage = {"DIR [OPTIONS]"},
        .details =
            "The policy is the run's rules for which checkpoints to keep, stored in DIR/ckpt.toml. A policy "
            "flag such as --keep-last overrides its setting for this call only. Pinned checkpoints are never "
            "deleted.",
        .examples = {"ckpt prune runs/gpt --dry-run", "ckpt prune runs/gpt --keep-last 3 --major-every 1000",
                     "ckpt prune --recursive --quiet runs",
                     "ckpt prune --recursive --dry-run --keep-last 2 runs"}};
  }

  Exit run() override {
    if (!recursive_) {
      const Json report = prune(run_.directory);
      if (json_) print_json(report);
      return exit_;
    }
    if ((options_.overrides != Retention{} && !options_.dry_run) || !run_.pattern.empty()) {
      internal::fail(ErrorCode::invalid_argument,
                     "--recursive uses each run's own ckpt.toml. It takes no --pattern, and no policy flags "
                     "without --dry-run");
    }
    Json reports = Json::array();
    const auto report_failure = [&](const std::filesystem::path& path, const Error& error) {
      print_error(error.what());
      // With --recursive, a bad ckpt.toml counts as a failure in that run, and not as bad usage.
      exit_ = std::max(exit_, exit_for(error) == Exit::usage ? Exit::failed : exit_for(error));
      if (json_) reports.push_back(report_json(path, {.errors = {error.what()}}));
    };
    const auto root = internal::path_to_read(run_.directory, internal::Log());
    // A dry run with policy flags also covers the runs that have no ckpt.toml.
    const auto wanted = options_.overrides == Retention{} ? internal::Runs::with_policy : internal::Runs::all;
    for (const auto& path : internal::find_runs(root, wanted, report_failure)) {
      try {
        reports.push_back(prune(path));
      } catch (const Error& error) {
        report_failure(path, error);
      }
    }
    if (json_) print_json(reports);
    if (prints_text())
      print_line(reports.empty() ? "no folder with a ckpt.toml was found"
                                 : fmt::format("in all, {}: {}", counted(runs_, "run"), outcome(total_)));
    return exit_;
  }

 private:
  struct Counts {
    std::size_t deleted = 0;
    std::size_t kept = 0;
    std::uint64_t freed_bytes = 0;
  };

  std::string outcome(const Counts& counts) const {
    return fmt::format("{} {}, freeing {}; {} kept", options_.dry_run ? "would delete" : "deleted",
                       counted(counts.deleted, "checkpoint"), format_size(counts.freed_bytes), counts.kept);
  }

  bool prints_text() const { return !quiet_ && !json_; }

  Json prune(const std::filesystem::path& path) {
    Store store(path, {}, run_.pattern);
    PruneReport report = store.prune(options_);
    const auto is_whole = [](const PruneDecision& it) { return it.checkpoint.status == Status::ok; };
    const std::string why =
        std::ranges::any_of(report.decisions, is_whole) ? "" : internal::why_nothing_is_listed(store);
    if (prints_text() && why.empty()) print_report(path, report);
    if (!why.empty() && !(quiet_ && recursive_)) report.warnings.push_back(why);
    ++runs_;
    for (const std::string& warning : report.warnings)
      print_warning(fmt::format("{}: {}", path.native(), warning));
    for (const std::string& error : report.errors) print_error(fmt::format("{}: {}", path.native(), error));
    if (!report.errors.empty()) exit_ = std::max(exit_, Exit::failed);
    return json_ ? report_json(path, report) : Json();
  }

  Json report_json(const std::filesystem::path& path, const PruneReport& report) const {
    Json checkpoints = Json::array();
    for (const auto& [checkpoint, keep, reason] : report.decisions) {
      checkpoints.push_back({{"id", checkpoint.id},
                             {"step", checkpoint.step},
                             {"bytes", checkpoint.bytes},
                             {"keep", keep},
                             {"reason", reason}});
    }
    return {{"path", path.native()},
            {"dry_run", options_.dry_run},
            {"checkpoints", std::move(checkpoints)},
            {"freed_bytes", report.freed_bytes},
            {"warnings", report.warnings},
            {"errors", report.errors}};
  }

  void print_report(const std::filesystem::path& path, const PruneReport& report) {
    if (recursive_) print_line(path.native());
    Table table({"ID", ">SIZE", "ACTION", "WHY"});
    Counts counts{.freed_bytes = report.freed_bytes};
    for (const auto& [checkpoint, keep, reason] : report.decisions) {
      table.add({checkpoint.id, format_size(checkpoint.bytes), keep ? "keep" : "delete", reason});
      ++(keep ? counts.kept : counts.deleted);
    }
    if (!report.decisions.empty()) table.print();
    print_line(outcome(counts));
    total_ = {total_.deleted + counts.deleted, total_.kept + counts.kept,
              total_.freed_bytes + counts.freed_bytes};
  }

  RunArguments run_;
  PruneOptions options_;
  bool recursive_ = false;
  bool quiet_ = false;
  bool json_ = false;
  Exit exit_ = Exit::done;
  std::size_t runs_ = 0;
  Counts total_;
};

}  // namespace

void add_prune(Commands& commands) { commands.push_back(std::make_unique<PruneCommand>()); }

}  // namespace ckpt::cli
