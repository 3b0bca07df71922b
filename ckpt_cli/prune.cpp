#include <algorithm>
#include <filesystem>
#include <memory>
#include <string>
#include <utility>

#include "api/files.hpp"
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
    arguments.flag("-r,--recursive", recursive_, "Every run under DIR that has a ckpt.toml, each by its own");
    arguments.flag("-q,--quiet", quiet_, "Print only what went wrong");
    arguments.json(json_);
    return {"prune",
            "Delete what the policy does not keep; flags override it for this call",
            {"ckpt prune runs/gpt --dry-run", "ckpt prune runs/gpt --keep-last 3 --major-every 1000",
             "ckpt prune --recursive --quiet runs"}};
  }

  Exit run() override {
    if (!recursive_) {
      const Json report = prune(run_.directory);
      if (json_) print_json(report);
      return exit_;
    }
    if (options_.overrides != Retention{} || !run_.pattern.empty()) {
      internal::fail(ErrorCode::invalid_argument,
                     "--recursive goes by each run's ckpt.toml, and takes no policy flags or --pattern");
    }
    Json reports = Json::array();
    const auto report_failure = [&](const std::filesystem::path& path, const Error& error) {
      print_error(error.what());
      // With --recursive, a bad ckpt.toml counts as a failure in that run, and not as bad usage.
      exit_ = std::max(exit_, exit_for(error) == Exit::usage ? Exit::failed : exit_for(error));
      if (json_) reports.push_back(report_json(path, {.errors = {error.what()}}));
    };
    const auto root = internal::path_to_read(run_.directory, internal::Log());
    for (const auto& path : internal::find_runs(root, report_failure)) {
      try {
        reports.push_back(prune(path));
      } catch (const Error& error) {
        report_failure(path, error);
      }
    }
    if (json_) print_json(reports);
    if (reports.empty() && prints_text()) print_line("no folder with a ckpt.toml was found");
    return exit_;
  }

 private:
  bool prints_text() const { return !quiet_ && !json_; }

  Json prune(const std::filesystem::path& path) {
    const PruneReport report = Store(path, {}, run_.pattern).prune(options_);
    if (prints_text()) print_report(path, report);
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

  void print_report(const std::filesystem::path& path, const PruneReport& report) const {
    if (recursive_) print_line(path.native());
    Table table({"ID", ">SIZE", "ACTION", "WHY"});
    std::size_t dropped = 0;
    for (const auto& [checkpoint, keep, reason] : report.decisions) {
      table.add({checkpoint.id, format_size(checkpoint.bytes), keep ? "keep" : "delete", reason});
      dropped += keep ? 0 : 1;
    }
    if (!report.decisions.empty()) table.print();
    print_line(fmt::format("{} {}, freeing {}; {} kept", options_.dry_run ? "would delete" : "deleted",
                           counted(dropped, "checkpoint"), format_size(report.freed_bytes),
                           report.decisions.size() - dropped));
  }

  RunArguments run_;
  PruneOptions options_;
  bool recursive_ = false;
  bool quiet_ = false;
  bool json_ = false;
  Exit exit_ = Exit::done;
};

}  // namespace

void add_prune(Commands& commands) { commands.push_back(std::make_unique<PruneCommand>()); }

}  // namespace ckpt::cli
