#include <memory>
#include <string>
#include <utility>
#include <vector>

#include "api/import.hpp"
#include "api/text.hpp"
#include "command.hpp"
#include "json.hpp"
#include "output.hpp"
#include "progress.hpp"

namespace ckpt::cli {
namespace {

class ImportCommand final : public Command {
 public:
  Help declare(Arguments& arguments) override {
    arguments.required(
        "FILE", file_,
        "The checkpoint to import: a file from torch.save, torch::save, safetensors or llm.c, "
        "or a checkpoint folder, such as one from Distributed Checkpoint or Hugging Face's Trainer");
    arguments.directory(directory_);
    arguments.option("--step", "N",
                     "The step that the checkpoint was saved at (default: the step stored in the file, or "
                     "else the one in its name)",
                     [this](const std::string& text) { options_.step = internal::parse_count(text); });
    arguments.option("--with", "NAME=FILE",
                     "Also import FILE as the part called NAME, such as an optimizer that was saved "
                     "separately; may be repeated",
                     [this](const std::string& text) {
                       const std::size_t sign = text.find('=');
                       if (sign == 0 || sign == std::string::npos)
                         internal::fail(ErrorCode::invalid_argument,
                                        "'{}' is not NAME=FILE, such as optimizer=optimizer.pt", text);
                       parts_.emplace_back(text.substr(0, sign), text.substr(sign + 1));
                     });
    arguments.flag("--major", options_.major, major_help);
    arguments.dry_run(options_.dry_run);
    arguments.json(json_);
    return {.name = "import",
            .summary = "Add a checkpoint from another tool to a run",
            .usage = {"FILE DIR [OPTIONS]"},
            .details = "It becomes the run's latest checkpoint, so the trainer resumes from it.",
            .examples = {"ckpt import old/checkpoint_step5000.pt runs/gpt",
                         "ckpt import model.pt runs/gpt --with optimizer=optimizer.pt --step 5000",
                         "ckpt import output/checkpoint-500 runs/gpt"}};
  }

  Exit run() override {
    const Checkpoint source = Store(file_).open();
    for (const auto& [name, file] : parts_) options_.parts.emplace_back(name, Store(file).open());
    ProgressBar bar("importing");
    options_.log = bar.logger();
    options_.progress = bar.report();
    const auto [info, pinned, deleted] = internal::import_and_report(source, directory_, options_);
    bar.erase();
    if (json_) {
      Json json = to_json(info);
      json["dry_run"] = options_.dry_run;
      json["newly_pinned"] = pinned;
      json["deleted"] = deleted;
      print_json(json);
    } else if (options_.dry_run) {
      print_line(fmt::format("would import {} as {}, which would be the latest", source.info().id, info.id));
    } else {
      print_line(fmt::format("imported {} as {}, {}", source.info().id, info.id, format_size(info.bytes)));
    }
    return Exit::done;
  }

 private:
  std::string file_;
  std::string directory_;
  std::vector<std::pair<std::string, std::string>> parts_;
  ImportOptions options_;
  bool json_ = false;
};

}  // namespace

void add_import(Commands& commands) { commands.push_back(std::make_unique<ImportCommand>()); }

}  // namespace ckpt::cli
