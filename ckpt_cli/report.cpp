#include <algorithm>
#include <memory>
#include <string>

#include "api/files.hpp"
#include "api/mirror.hpp"
#include "api/text.hpp"
#include "command.hpp"
#include "describe.hpp"
#include "json.hpp"
#include "output.hpp"
#include "report/page.hpp"

namespace ckpt::cli {
namespace {

class ReportCommand final : public Command {
 public:
  Help declare(Arguments& arguments) override {
    arguments.directory(directory_);
    arguments.output("FILE", file_, "The .html file to write; it is overwritten if it exists");
    arguments.json(json_);
    return {.name = "report",
            .summary = "Write an HTML page with a run's charts and events",
            .usage = {"DIR -o FILE [OPTIONS]"},
            .details = "The page is a single file, and needs no network to be viewed.",
            .examples = {"ckpt report runs/gpt -o run.html"}};
  }

  Exit run() override {
    const internal::Path file = internal::normalized(file_);
    // The output must be named .html, so that a wrong tab completion can't overwrite a checkpoint's file.
    const std::string extension = internal::lowercase(file.extension().native());
    if (extension != ".html" && extension != ".htm")
      internal::fail(ErrorCode::invalid_argument, "{} does not end in .html", file_);
    const Store store = Store(Store(directory_).directory());
    RunRecord run{store.directory().filename(), store.list(true), internal::read_events(store)(), {}};
    const auto latest = std::find_if(run.checkpoints.rbegin(), run.checkpoints.rend(),
                                     [](const auto& it) { return it.live; });
    if (latest != run.checkpoints.rend()) run.skipped = internal::skipped_data(store, latest->id);
    if (const auto mirror = internal::mirror_summary(store)) run.only_in_mirror = mirror->only_there;
    run.history.add(run.events);
    std::erase_if(run.events, is_measurement);
    const std::string page = report_page(run);
    internal::write_output_file(file, page);
    if (json_) {
      print_json({{"path", file.native()}, {"bytes", page.size()}});
    } else {
      print_line(fmt::format("wrote {} ({})", file_, format_size(page.size())));
    }
    return Exit::done;
  }

 private:
  std::string directory_;
  std::string file_;
  bool json_ = false;
};

}  // namespace

void add_report(Commands& commands) { commands.push_back(std::make_unique<ReportCommand>()); }

}  // namespace ckpt::cli
