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
    arguments.required("FILE", file_,
                       "From torch.save, torch::save, safetensors or llm.c; or a checkpoint's folder, such "
                       "as Distributed Checkpoint's");
    arguments.directory(directory_);
    arguments.option("--step", "N", "Where the file and its name do not tell it",
                     [this](const std::string& text) { options_.step = internal::parse_count(text); });
    arguments.option("--with", "NAME=FILE", "A part from a file of its own; may be repeated",
                     [this](const std::string& text) {
                       const std::size_t sign = text.find('=');
                       if (sign == 0 || sign == std::string::npos)
                         internal::fail(ErrorCode::invalid_argument,
                                        "'{}' is not like optimizer=optimizer.pt", text);
                       parts_.emplace_back(text.substr(0, sign), text.substr(sign + 1));
                     });
    arguments.flag("--major", options_.major, "Keep it for good");
    arguments.dry_run(options_.dry_run);
    arguments.json(json_);
    return {"import",
            "Add another tool's checkpoint to a run, so that a trainer resumes from it",
            {"ckpt import old/checkpoint_step5000.pt runs/gpt",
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
