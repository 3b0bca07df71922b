#include <memory>
#include <string>

#include "api/mirror.hpp"
#include "api/text.hpp"
#include "command.hpp"
#include "json.hpp"
#include "output.hpp"
#include "progress.hpp"

namespace ckpt::cli {
namespace {

class SyncCommand final : public Command {
 public:
  Help declare(Arguments& arguments) override {
    arguments.required("FROM", from_, "The run's directory, to upload; or its mirror, to download");
    arguments.required("TO", to_, "The mirror to upload to, or the directory to download into");
    arguments.flag("-q,--quiet", quiet_, "Print only warnings and errors");
    arguments.json(json_);
    return {
        .name = "sync",
        .summary = "Copy a run to a mirror, or from a mirror to a directory",
        .usage = {"FROM TO [OPTIONS]"},
        .details =
            "A mirror is a second copy of a run, in a bucket (s3://, gs://, az:// or rclone:NAME:PATH) or in "
            "another directory. Only what is missing is copied, so you can repeat an interrupted sync.",
        .examples = {"ckpt sync runs/gpt s3://lab/gpt", "ckpt sync s3://lab/gpt runs/gpt",
                     "ckpt sync --quiet runs/gpt /mnt/backup/gpt"}};
  }

  Exit run() override {
    ProgressBar bar("copying", "run the same command again to continue");
    const internal::SyncReport report = internal::sync_paths(from_, to_, bar.logger(), bar.report());
    bar.erase();
    if (json_) {
      print_json({{"copied", report.copied}, {"deleted", report.deleted}, {"errors", report.errors}});
    } else if (!quiet_) {
      print_line(fmt::format(
          "copied {}{}", counted(report.copied.size(), "checkpoint"),
          report.deleted.empty() ? "" : fmt::format("; pruned {} from the mirror", report.deleted.size())));
    }
    for (const std::string& error : report.errors) print_error(error);
    return report.errors.empty() ? Exit::done : Exit::failed;
  }

 private:
  std::string from_;
  std::string to_;
  bool quiet_ = false;
  bool json_ = false;
};

}  // namespace

void add_sync(Commands& commands) { commands.push_back(std::make_unique<SyncCommand>()); }

}  // namespace ckpt::cli
