#include "foreign/series.hpp"

#include <algorithm>
#include <array>
#include <charconv>
#include <initializer_list>
#include <utility>
#include <vector>

#include "formats/fail.hpp"
#include "formats/text/escape.hpp"
#include "formats/text/units.hpp"

namespace ckpt::internal {
namespace {

using Words = std::initializer_list<std::string_view>;
constexpr std::string_view digits = "0123456789";
constexpr std::string_view letters = "abcdefghijklmnopqrstuvwxyz";
constexpr std::string_view separators = "_-=. ";
constexpr int max_wildcards = 3;

bool is_one_of(std::string_view word, Words words) { return std::ranges::count(words, word) > 0; }

bool contains_one_of(std::string_view text, Words words) {
  return std::ranges::any_of(words,
                             [&](std::string_view it) { return text.find(it) != std::string_view::npos; });
}

std::size_t end_of_digits(std::string_view text, std::size_t from) {
  return std::min(text.find_first_not_of(digits, from), text.size());
}

// Parses the digits at the start of `text`, and removes them from it.
std::optional<std::int64_t> take_count(std::string_view& text) {
  const std::size_t length = end_of_digits(text, 0);
  std::int64_t count = 0;
  if (length == 0 || std::from_chars(text.data(), text.data() + text.size(), count).ec != std::errc())
    return std::nullopt;
  text.remove_prefix(length);
  return count;
}

std::string_view extension_of(std::string_view name) {
  for (const std::string_view it :
       {".pth.tar", ".pt.tar", ".pt", ".pth", ".ckpt", ".safetensors", ".bin", ".tar"}) {
    if (name.ends_with(it)) return it;
  }
  return {};
}

std::string_view without_separators(std::string_view text) {
  return text.substr(0, text.find_last_not_of(separators) + 1);
}

std::string_view last_word_of(std::string_view text) {
  text = without_separators(text);
  return text.substr(text.find_last_not_of(letters) + 1);
}

bool is_step_word(std::string_view word) {
  return is_one_of(word, {"step", "steps", "iter", "iters", "iteration", "batch", "update", "updates"});
}

bool is_epoch_word(std::string_view word) { return is_one_of(word, {"epoch", "epochs", "ep"}); }

bool is_rank_word(std::string_view word) {
  return is_one_of(word, {"rank", "shard", "part", "proc", "process", "worker", "node", "gpu", "expert", "dp",
                          "mp", "pp", "tp", "ep", "cp", "sp"});
}

bool is_checkpoint_word(std::string_view word) {
  return is_one_of(word, {"checkpoint", "ckpt", "chkpt", "model", "snapshot", "weights", "optimizer", "optim",
                          "scheduler"});
}

// Returns whether the text ends in a name such as max_iter or warmup_steps, which tells two runs apart.
bool names_setting(std::string_view text) {
  text = without_separators(text);
  const std::string_view word = last_word_of(text);
  const std::string_view qualifier = last_word_of(text.substr(0, text.size() - word.size()));
  return qualifier == "max" ||
         (word.ends_with('s') && is_one_of(qualifier, {"num", "total", "warmup", "accum", "accumulation"}));
}

// The text of a name, in lower case, up to its step, its epoch and each other whole number.
struct NumberLabels {
  std::string_view step{};
  std::string_view epoch{};
  std::vector<std::string_view> others{};

  bool has_other(bool (*is_wanted)(std::string_view word)) const {
    return std::ranges::any_of(others, [&](std::string_view it) { return is_wanted(last_word_of(it)); });
  }
};

// Notes in `found` how far the name shows that its numbers count progress.
void judge_labels(const NumberLabels& labels, std::string_view lower, bool has_step, SeriesName& found) {
  const std::string_view step = last_word_of(labels.step), epoch = last_word_of(labels.epoch);
  const auto is_plain_step_word = [](std::string_view it) { return is_step_word(it) && it != "batch"; };
  // A batch's number is written behind its epoch. Anywhere else it may be the batch size.
  const bool may_be_size = step == "batch" && !(found.epoch && labels.epoch.size() < labels.step.size());
  const bool is_step_sure = is_step_word(step) && !may_be_size && !names_setting(labels.step) &&
                            !(step.ends_with('s') && labels.has_other(is_plain_step_word));
  const bool may_be_rank =
      epoch == "ep" && (labels.has_other(is_rank_word) || labels.has_other(is_checkpoint_word) ||
                        contains_one_of(lower, {"expert", "moe"}));
  const bool is_epoch_sure = found.epoch && !may_be_rank && !names_setting(labels.epoch) &&
                             !(epoch != "epoch" && labels.has_other(is_epoch_word));
  found.has_bare_number = !is_step_sure && !is_epoch_sure;
  found.has_ambiguous_word =
      found.epoch && (!is_epoch_sure || epoch != "epoch" || (has_step && !is_step_sure));
  if (found.has_ambiguous_word && has_step) found.sure_count = is_step_sure ? found.step : found.epoch;
}

// Lightning adds "-v1" to a name that an earlier run has taken.
std::string_view version_of(std::string_view stem) {
  const std::size_t at = stem.rfind("-v");
  return at != std::string_view::npos && end_of_digits(stem, at + 2) == stem.size() ? stem.substr(at) : "";
}

std::optional<SeriesName> recognize_tool(std::string_view name) {
  const auto numbered = [&](std::string_view prefix, std::size_t width,
                            std::string_view& rest) -> std::optional<std::int64_t> {
    if (!name.starts_with(prefix) ||
        (width > 0 && end_of_digits(name, prefix.size()) != prefix.size() + width))
      return std::nullopt;
    rest = name.substr(prefix.size());
    return take_count(rest);
  };
  std::string_view rest;
  if (const auto step = numbered("checkpoint-", 0, rest); step && rest.empty())
    return SeriesName{Layout::hugging_face, "checkpoint-{step}", *step};
  for (const auto& [prefix, ending] : {std::pair{"DONE_", ""}, {"model_", ".bin"}, {"state_", ".bin"}}) {
    const auto step = numbered(prefix, 8, rest);
    if (step && name.starts_with("state_"))
      rest = rest.starts_with('_') && end_of_digits(rest, 1) == 6 ? rest.substr(6) : "?";
    if (step && rest == ending) return SeriesName{Layout::llmc, "model_{step}.bin", *step};
  }
  return std::nullopt;
}

// Returns the metric that the text before a number names. Lightning writes "val_loss=0.12", and others write
// "loss0.12" or "acc_91.5". A setting such as "lr=0.01" is no metric, because it tells two runs apart.
std::optional<std::string> metric_named(std::string_view key) {
  key = without_separators(key);
  key.remove_prefix(key.rfind('-') + 1);
  key.remove_prefix(std::min(key.find_first_not_of(separators), key.size()));
  const bool is_score =
      contains_one_of(key, {"loss", "acc", "score", "metric", "auc", "f1", "ppl", "perplexity", "iou", "bleu",
                            "wer", "map", "psnr", "dice", "error", "mse", "mae", "val", "reward"});
  const bool is_setting =
      contains_one_of(key, {"weight", "scale", "coef", "lambda", "ratio", "split", "frac", "power"});
  return is_score && !is_setting && last_word_of(key) != "lr" ? std::optional<std::string>(key)
                                                              : std::nullopt;
}

// Finds the step, the epoch and the metrics in a file's name. With `is_loose`, a number after a word such as
// "checkpoint" or "model" also counts as the step.
std::optional<SeriesName> read_numbers(std::string_view stem, bool is_loose) {
  const std::string lower = lowercase(stem);
  SeriesName found;
  std::optional<std::int64_t> step;
  NumberLabels labels;
  std::size_t done = 0, key_start = 0;
  for (std::size_t start = 0; (start = stem.find_first_of(digits, done)) != std::string_view::npos;) {
    const std::string_view before = std::string_view(lower).substr(0, start), word = last_word_of(before);
    std::string_view rest = std::string_view(lower).substr(start);
    const auto count = take_count(rest);
    std::size_t end = end_of_digits(stem, start);
    const bool has_fraction = rest.starts_with('.') && end_of_digits(rest, 1) > 1;
    const bool is_whole =
        count && !has_fraction && (rest.empty() || letters.find(rest[0]) == std::string_view::npos);
    const bool is_date = end - start == 8 && stem.substr(start).starts_with("20");
    const bool names_step = is_step_word(word) || (is_loose && !is_date &&
                                                   (end - start == stem.size() || is_checkpoint_word(word)));
    const auto metric =
        has_fraction && (step || found.epoch) ? metric_named(before.substr(key_start)) : std::nullopt;
    found.series += stem.substr(done, start - done);
    if (is_whole && names_step && !step) {
      step = count;
      labels.step = before;
      found.series += "{step}";
    } else if (is_whole && is_epoch_word(word) && !found.epoch) {
      found.epoch = count;
      labels.epoch = before;
      found.series += "{epoch}";
    } else if (metric) {
      end = end_of_digits(stem, end + 1);
      const std::size_t sign = before.ends_with("=-") ? 1 : 0;
      found.metrics[*metric] = parse_number(stem.substr(start - sign, end - start + sign));
      found.series.replace(found.series.size() - sign, sign, "*");
    } else {
      if (is_whole) labels.others.push_back(before);
      found.series += stem.substr(start, end - start);
    }
    // A digit may be part of a key, as in "top1".
    if (before.ends_with('=') || before.ends_with('.') || found.series.ends_with('}') || metric)
      key_start = end;
    done = end;
  }
  if (!step && !found.epoch) return std::nullopt;
  found.series += stem.substr(done);
  found.step = step.value_or(found.epoch.value_or(0));
  judge_labels(labels, lower, step.has_value(), found);
  return found;
}

// Removes a field such as "{step}" from the start of `pattern`, and returns whether it was there.
// "{step:06d}" is accepted too, so that users can pass the trainer's own format string.
bool take_field(std::string_view& pattern, std::string_view field) {
  const std::size_t end = pattern.find('}');
  if (!pattern.starts_with('{') || end == std::string_view::npos ||
      pattern.substr(1, std::min(end, pattern.find(':')) - 1) != field)
    return false;
  pattern.remove_prefix(end + 1);
  return true;
}

bool match_rest(std::string_view name, std::string_view pattern, std::optional<std::int64_t>& step,
                std::optional<std::int64_t>& epoch) {
  while (!pattern.empty() && pattern[0] != '*') {
    if (const bool is_step = take_field(pattern, "step"); is_step || take_field(pattern, "epoch")) {
      std::optional<std::int64_t>& count = is_step ? step : epoch;
      count = take_count(name);
      if (!count) return false;
    } else if (name.starts_with(pattern[0])) {
      name.remove_prefix(1);
      pattern.remove_prefix(1);
    } else {
      return false;
    }
  }
  if (pattern.empty()) return name.empty();
  for (std::size_t skipped = 0; skipped <= name.size(); ++skipped) {
    if (match_rest(name.substr(skipped), pattern.substr(1), step, epoch)) return true;
  }
  return false;
}

}  // namespace

std::optional<SeriesName> recognize_name(std::string_view name) {
  if (auto tool = recognize_tool(name)) return tool;
  const std::string_view extension = extension_of(name);
  const std::string_view stem = stem_of(name);
  if (extension.empty() || name.starts_with('.') || stem.find("-of-") != std::string_view::npos)
    return std::nullopt;
  auto found = read_numbers(stem, false);
  if (!found) found = read_numbers(stem, true);
  if (found) found->series += extension;
  return found;
}

std::optional<SeriesName> match_pattern(std::string_view name, std::string_view pattern) {
  int fields = 0;
  for (std::string_view rest = pattern; !rest.empty();) {
    if (take_field(rest, "step") || take_field(rest, "epoch")) {
      ++fields;
    } else {
      fields -= rest[0] == '{' || rest[0] == '/' ? 1000 : 0;
      rest.remove_prefix(1);
    }
  }
  if (fields < 1 || std::ranges::count(pattern, '*') > max_wildcards)
    fail(ErrorCode::invalid_argument,
         "the pattern '{}' must be a file's name with {{step}} or {{epoch}} in it, and at most three *",
         pattern);
  SeriesName found{.series = std::string(pattern)};
  std::optional<std::int64_t> step;
  if (!match_rest(name, pattern, step, found.epoch)) return std::nullopt;
  found.step = step.value_or(found.epoch.value_or(0));
  return found;
}

std::optional<std::string> pattern_for(std::string_view series) {
  // A pattern has no way to spell a brace, and what is shown as an escape could not be pasted.
  const bool is_shown_as_it_is = escape_for_terminal(series) == series;
  std::string pattern;
  for (std::size_t at = 0; at < series.size(); ++at) {
    const std::string_view rest = series.substr(at);
    const bool is_brace = rest[0] == '{' && !rest.starts_with("{step}") && !rest.starts_with("{epoch}");
    const bool is_printable = is_shown_as_it_is || (rest[0] >= ' ' && rest[0] <= '~');
    const char next = is_printable && !is_brace ? rest[0] : '*';
    if (next != '*' || !pattern.ends_with('*')) pattern += next;
  }
  return std::ranges::count(pattern, '*') <= max_wildcards ? std::optional(pattern) : std::nullopt;
}

std::string_view stem_of(std::string_view name) {
  return name.substr(0, name.size() - extension_of(name).size());
}

bool announces_progress(std::string_view text) {
  const std::string lower = lowercase(text.substr(0, text.find_last_not_of("_-=:\"' ") + 1));
  const std::string_view word = std::string_view(lower).substr(lower.find_last_not_of(letters) + 1);
  return is_step_word(word) || is_epoch_word(word);
}

bool is_latest_of(std::string_view name, std::string_view series) {
  const std::string_view extension = extension_of(name);
  if (extension.empty() || !series.ends_with(extension)) return false;
  const std::string stem = lowercase(name.substr(0, name.size() - extension.size()));
  const std::string_view word = last_word_of(stem);
  const std::string_view prefix =
      without_separators(std::string_view(stem).substr(0, stem.size() - word.size()));
  if (stem == "last" + std::string(version_of(stem)))
    return version_of(stem) == version_of(series.substr(0, series.size() - extension.size()));
  const std::string start = lowercase(without_separators(series.substr(0, series.find('{'))));
  const std::string_view without_counter =
      without_separators(std::string_view(start).substr(0, start.size() - last_word_of(start).size()));
  const bool has_counter = is_one_of(last_word_of(start), {"epoch", "ep", "step", "iter", "iteration"});
  return is_one_of(word, {"last", "latest"}) && stem.ends_with(word) &&
         (prefix.empty() || prefix == start || (has_counter && prefix == without_counter));
}

std::string without_version(std::string_view series) {
  const std::string_view extension = extension_of(series),
                         stem = series.substr(0, series.size() - extension.size());
  return fmt::format("{}{}", stem.substr(0, stem.size() - version_of(stem).size()), extension);
}

std::string without_rank(std::string_view series) {
  const std::string lower = lowercase(series);
  std::string result;
  std::size_t done = 0;
  for (std::size_t start = 0; (start = series.find_first_of(digits, done)) != std::string_view::npos;) {
    const std::string_view before = without_separators(std::string_view(lower).substr(0, start));
    const bool is_rank = before.ends_with('}') || is_rank_word(last_word_of(before));
    const std::size_t end = end_of_digits(series, start);
    result += series.substr(done, start - done);
    result += is_rank ? "#" : series.substr(start, end - start);
    done = end;
  }
  return result.append(series.substr(done));
}

bool is_companion(std::string_view series) {
  return contains_one_of(lowercase(series), {"optim", "opt_", "sched", "scaler", "rng"});
}

bool is_trainer_file(std::string_view name) {
  std::string shape;  // The name, with one # in place of each number.
  for (const char character : name) {
    const bool is_digit = digits.find(character) != std::string_view::npos;
    if (!is_digit || !shape.ends_with('#')) shape += is_digit ? '#' : character;
  }
  return is_one_of(shape, {"model.safetensors",
                           "model-#-of-#.safetensors",
                           "model.safetensors.index.json",
                           "pytorch_model.bin",
                           "pytorch_model-#-of-#.bin",
                           "pytorch_model.bin.index.json",
                           "adapter_model.safetensors",
                           "adapter_model.bin",
                           "adapter_config.json",
                           "optimizer.pt",
                           "scheduler.pt",
                           "scaler.pt",
                           "rng_state.pth",
                           "rng_state_#.pth",
                           "training_args.bin",
                           "trainer_state.json",
                           "config.json",
                           "generation_config.json",
                           "preprocessor_config.json",
                           "processor_config.json",
                           "tokenizer.json",
                           "tokenizer.model",
                           "tokenizer_config.json",
                           "special_tokens_map.json",
                           "added_tokens.json",
                           "vocab.json",
                           "vocab.txt",
                           "merges.txt",
                           "spiece.model",
                           "sentencepiece.bpe.model",
                           "chat_template.jinja"});
}

}  // namespace ckpt::internal
