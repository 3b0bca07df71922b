#include <cstdint>
#include <memory>
#include <optional>
#include <string>

#include "api/export.hpp"
#include "api/files.hpp"
#include "api/text.hpp"
#include "command.hpp"
#include "json.hpp"
#include "output.hpp"
#include "progress.hpp"

namespace ckpt::cli {
namespace {

class ExportCommand final : public Command {
 public:
  Help declare(Arguments& arguments) override {
    arguments.run(run_);
    arguments.optional("REF", ref_, ref_help("latest"));
    arguments.output("PATH", file_,
                     "Where to write. The name chooses the format: NAME.pt for torch.load, NAME.safetensors, "
                     "or NAME/ for a folder that Hugging Face's from_pretrained opens");
    arguments.only(options_.only);
    arguments.option("--dtype", "TYPE", "Convert floating-point tensors to bf16, fp16, fp32 or fp64",
                     [this](const std::string& text) { options_.dtype = internal::parse_dtype(text); });
    arguments.option(
        "--max-shard-size", "SIZE",
        "When writing a folder, split the weights into files of at most this size (default: 5GB)",
        [this](const std::string& text) { options_.max_shard_bytes = internal::parse_size(text); });
    arguments.flag("-f,--force", options_.force, "Overwrite the output if it exists");
    arguments.json(json_);
    return {.name = "export",
            .summary = "Write a checkpoint as a .pt file, safetensors or a model folder",
            .usage = {"DIR [REF] -o PATH [OPTIONS]"},
            .examples = {"ckpt export runs/gpt -o last.pt",
                         "ckpt export runs/gpt best -o model.safetensors --only model --dtype bf16",
                         "ckpt export runs/gpt best -o ready/"}};
  }

  Exit run() override {
    file_ = internal::expanded(file_);
    const Checkpoint source = run_.store().open(ref_.value_or("latest"));
    ProgressBar bar("exporting");
    options_.log = bar.logger();
    options_.progress = bar.report();
    const std::uint64_t bytes = export_checkpoint(source, file_, options_);
    bar.erase();
    if (json_) {
      print_json({{"id", source.info().id}, {"path", file_}, {"bytes", bytes}});
    } else {
      print_line(fmt::format("exported {} to {}, {}", source.info().id, file_, format_size(bytes)));
    }
    return Exit::done;
  }

 private:
  RunArguments run_;
  std::optional<std::string> ref_;
  std::string file_;
  ExportOptions options_;
  bool json_ = false;
};

}  // namespace

void add_export(Commands& commands) { commands.push_back(std::make_unique<ExportCommand>()); }

}  // namespace ckpt::cli
