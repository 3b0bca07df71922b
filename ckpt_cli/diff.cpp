#include <memory>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "api/diff.hpp"
#include "api/files.hpp"
#include "api/reference.hpp"
#include "api/text.hpp"
#include "command.hpp"
#include "json.hpp"
#include "output.hpp"
#include "progress.hpp"

namespace ckpt::cli {
namespace {

struct Compared {
  std::string path;
  std::optional<std::string> ref{};
};

// Splits the arguments into the two checkpoints to compare. A path starts a new one, and any other word is a
// reference within the run before it.
std::vector<Compared> sides_in(const std::vector<std::string>& words) {
  std::vector<Compared> sides;
  for (const std::string& word : words) {
    const bool is_ref_word = internal::Reference(word).is_keyword_or_step();
    const bool is_path = word.find('/') != std::string::npos || (!is_ref_word && internal::path_exists(word));
    if (is_path || sides.empty() || internal::is_file(sides.back().path)) {
      sides.push_back({word});
    } else if (sides.back().ref) {
      sides.push_back({std::string(sides.back().path), word});
    } else {
      sides.back().ref = word;
    }
  }
  if (sides.size() == 1 && sides[0].ref) sides.push_back({std::string(sides[0].path)});
  if (sides.size() != 2)
    internal::fail(ErrorCode::invalid_argument, "give two checkpoints, as DIR REF REF or as two paths");
  return sides;
}

class DiffCommand final : public Command {
 public:
  Help declare(Arguments& arguments) override {
    arguments.required("PATH", words_,
                       "A run's directory, a checkpoint's folder, or a file such as model.pt");
    arguments.only(options_.only);
    arguments.flag("--rng", rng_, "Also compare the states of the random number generators");
    arguments.json(json_);
    return {.name = "diff",
            .summary = "Compare the tensors and values of two checkpoints",
            .usage = {"DIR REF [REF] [OPTIONS]", "PATH [REF] PATH [REF] [OPTIONS]"},
            .details =
                "The first form compares two checkpoints of the run in DIR. The second compares checkpoints "
                "in different places, which may have different formats. A REF is a step, an id, latest or "
                "best, and one that is left out means latest. It exits with 5 if the two differ.",
            .examples = {"ckpt diff runs/gpt 100 200",
                         "ckpt diff runs/gpt best model.safetensors --only model", "ckpt diff a.pt b.pt"}};
  }

  Exit run() override {
    const std::vector<Compared> sides = sides_in(words_);
    const Checkpoint first = Store(sides[0].path).open(sides[0].ref.value_or("latest"));
    const Checkpoint second = Store(sides[1].path).open(sides[1].ref.value_or("latest"));
    ProgressBar bar("comparing");
    options_.progress = bar.report();
    const std::vector<Difference> differences = internal::diff_states(first, second, options_, !rng_);
    bar.erase();
    if (json_) {
      print_as_json(first, second, differences);
    } else {
      print_as_text(first, second, differences);
      if (differences.empty() && !rng_ && options_.only.empty() && first.state().find("rng"))
        print_line("random generators were not compared; --rng does that");
    }
    return differences.empty() ? Exit::done : Exit::check_failed;
  }

 private:
  static void print_as_json(const Checkpoint& first, const Checkpoint& second,
                            const std::vector<Difference>& differences) {
    Json rows = Json::array();
    for (const Difference& it : differences) {
      rows.push_back(
          {{"name", it.name},
           {"first", or_null(it.first)},
           {"second", or_null(it.second)},
           {"largest_change", it.largest_change ? internal::number_to_json(*it.largest_change) : Json()}});
    }
    print_json({{"first", to_json(first.info())},
                {"second", to_json(second.info())},
                {"differences", std::move(rows)}});
  }

  static void print_as_text(const Checkpoint& first, const Checkpoint& second,
                            const std::vector<Difference>& differences) {
    Table table({"NAME", "FIRST", "SECOND", ">LARGEST CHANGE"});
    for (const Difference& it : differences)
      table.add({it.name, it.first.value_or("-"), it.second.value_or("-"),
                 it.largest_change ? fmt::format("{:.4g}", *it.largest_change) : ""});
    if (!differences.empty()) table.print();
    print_line(fmt::format(
        "{} and {} {}", first.info().id, second.info().id,
        differences.empty() ? "are the same" : "have " + counted(differences.size(), "difference")));
  }

  std::vector<std::string> words_;
  DiffOptions options_;
  bool rng_ = false;
  bool json_ = false;
};

}  // namespace

void add_diff(Commands& commands) { commands.push_back(std::make_unique<DiffCommand>()); }

}  // namespace ckpt::cli
