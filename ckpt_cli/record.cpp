#include <memory>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "api/text.hpp"
#include "command.hpp"
#include "json.hpp"
#include "output.hpp"

namespace ckpt::cli {

using namespace internal;

namespace {

class RecordCommand final : public Command {
 public:
  Help declare(Arguments& arguments) override {
    arguments.directory(directory_);
    arguments.describe("REF", ref_help("latest"));
    arguments.required("METRIC", words_, "A metric as NAME=NUMBER, such as val_loss=2.31");
    arguments.json(json_);
    return {.name = "record",
            .summary = "Attach metrics, such as a validation loss, to a checkpoint",
            .usage = {"DIR [REF] METRIC... [OPTIONS]"},
            .examples = {"ckpt record runs/gpt 4000 val_loss=2.31 accuracy=0.62",
                         "ckpt record runs/gpt/step-00004000 bleu=27.4"}};
  }

  Exit run() override {
    const bool has_ref = words_.front().find('=') == std::string::npos;
    Metrics metrics;
    for (const std::string& word : std::span(words_).subspan(has_ref ? 1 : 0)) {
      const std::size_t equals = word.rfind('=');
      if (equals == std::string::npos) fail(ErrorCode::invalid_argument, "'{}' is not NAME=NUMBER", word);
      const std::string name(trim(std::string_view(word).substr(0, equals)));
      metrics[name] = with_context(name, [&] { return parse_number(word.substr(equals + 1)); });
    }
    if (metrics.empty()) fail(ErrorCode::invalid_argument, "give at least one NAME=NUMBER");
    const CheckpointInfo info = Store(directory_).record(has_ref ? words_.front() : "latest", metrics);
    if (json_) {
      print_json(to_json(info));
    } else {
      print_line(fmt::format("recorded {} on {}", counted(metrics.size(), "metric"), info.id));
    }
    return Exit::done;
  }

 private:
  std::string directory_;
  std::vector<std::string> words_;  // REF, if it was given, and the metrics.
  bool json_ = false;
};

}  // namespace

void add_record(Commands& commands) { commands.push_back(std::make_unique<RecordCommand>()); }

}  // namespace ckpt::cli
