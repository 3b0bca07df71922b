#include <cstdint>
#include <map>
#include <memory>
#include <optional>
#include <string>

#include "api/files.hpp"
#include "api/text.hpp"
#include "command.hpp"
#include "json.hpp"
#include "output.hpp"
#include "progress.hpp"

namespace ckpt::cli {
namespace {

DType parse_dtype(const std::string& text) {
  const std::map<std::string, DType> short_names{
      {"bf16", DType::bfloat16}, {"f16", DType::float16}, {"fp16", DType::float16},
      {"half", DType::float16},  {"f32", DType::float32}, {"fp32", DType::float32},
      {"float", DType::float32}, {"f64", DType::float64}, {"fp64", DType::float64}};
  std::string name = internal::lowercase(internal::trim(text));
  if (name.starts_with("torch.")) name.erase(0, 6);
  const auto dtype = short_names.contains(name) ? short_names.at(name) : dtype_named(name);
  if (!dtype) internal::fail(ErrorCode::invalid_argument, "'{}' is none of bf16, fp16, fp32 and fp64", text);
  return *dtype;
}

class ExportCommand final : public Command {
 public:
  Help declare(Arguments& arguments) override {
    arguments.run(run_);
    arguments.optional("REF", ref_, std::string(ref_help) + " (default latest)");
    arguments.required("-o,--output", file_,
                       "A .pt file for torch.load, a .safetensors file, or FOLDER/ for from_pretrained");
    arguments.only(options_.only);
    arguments.option("--dtype", "TYPE", "Cast floats to bf16, fp16, fp32 or fp64",
                     [this](const std::string& text) { options_.dtype = parse_dtype(text); });
    arguments.option(
        "--max-shard-size", "SIZE", "The largest file of weights in a folder (default 5GB)",
        [this](const std::string& text) { options_.max_shard_bytes = internal::parse_size(text); });
    arguments.flag("-f,--force", options_.force, "Replace the file if it is there");
    arguments.json(json_);
    return {"export",
            "Write a checkpoint as a file or a folder that other tools open",
            {"ckpt export runs/gpt -o last.pt",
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
