#include "settings.hpp"

#include <CLI/CLI.hpp>
#include <charconv>
#include <cstdlib>

namespace {

// Accepts a decimal count of at least `lowest`, and strips leading zeros: CLI11 would read 0100 as octal.
CLI::Validator count_from(std::int64_t lowest) {
  const auto normalize = [lowest](std::string& text) -> std::string {
    std::int64_t count = 0;
    const auto [end, error] = std::from_chars(text.data(), text.data() + text.size(), count);
    if (error != std::errc() || end != text.data() + text.size() || count < lowest) {
      return "'" + text + "' is not a whole number from " + std::to_string(lowest) + " up";
    }
    text = std::to_string(count);
    return {};
  };
  return {normalize, ""};
}

}  // namespace

Settings parse_settings(int argc, char** argv) {
  Settings settings;
  CLI::App app("Trains a small byte-level transformer. Run it again to resume. It also runs under torchrun.",
               "ckpt-train-lm");
  app.option_defaults()->take_last();
  const auto count = [&](const char* flag, auto& value, const char* help, std::int64_t lowest = 0) {
    app.add_option(flag, value, help)->transform(count_from(lowest))->type_name("N");
  };
  app.add_option("--dir", settings.directory, "Where the checkpoints go")->required();
  app.add_option("--mirror", settings.mirror, "A directory or a URL, such as s3://lab/gpt, that gets a copy");
  count("--steps", settings.steps, "Train up to this step (default 200)");
  count("--every", settings.every, "Save every N steps (default 20)");
  count("--keep-last", settings.retention.keep_last, "Keep the newest N checkpoints (default: all)");
  count("--major-every", settings.retention.major_every, "Keep every step that divides by N");
  app.add_option("--data", settings.data, "A text file, or a folder of them (default: libckpt's manual)");
  app.add_option("--device", settings.device, "Such as cuda or cuda:1 (default cpu)");
  count("--batch-size", settings.batch_size, "Rows per step and rank (default 16)", 1);
  count("--micro-batch-size", settings.micro_batch_size, "Rows per pass (default: the whole batch)");
  app.add_flag("--tune", settings.tune, "Find the best rows per pass");
  app.add_flag("--overlap", settings.overlap, "Copy each snapshot during the next step");
  app.add_flag("--rewind", settings.rewind, "After a divergence, go back and leave out the data there");
  app.add_flag("--in-order", settings.in_order, "Read the text from its start to its end, with no shuffle");
  count("--diverge-at", settings.diverge_at,
        "Multiply the learning rate by 300 at this step, to see a spike");
  app.add_option("--leak-mib", settings.leak_mib,
                 "Leak this much per step on the device, to see the health guard act")
      ->check(CLI::Range(0.0, 1e9));
  try {
    app.parse(argc, argv);
  } catch (const CLI::ParseError& error) {
    std::exit(app.exit(error) == 0 ? 0 : 2);
  }
  return settings;
}
