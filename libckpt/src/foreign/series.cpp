#include "foreign/series.hpp"

#include <algorithm>
#include <array>
#include <initializer_list>
#include <utility>
#include <vector>

#include "foreign/pattern.hpp"
#include "formats/fail.hpp"
#include "formats/text/units.hpp"

namespace ckpt::internal {
namespace {

using Words = std::initializer_list<std::string_view>;
constexpr std::string_view digits = "0123456789";
constexpr std::string_view letters = "abcdefghijklmnopqrstuvwxyz";
constexpr std::string_view separators = "_-=. ";

bool is_one_of(std::string_view word, Words words) { return std::ranges::count(words, word) > 0; }

bool contains_one_of(std::string_view text, Words words) {
  return std::ranges::any_of(words,
                             [&](std::string_view it) { return text.find(it) != std::string_view::npos; });
}

std::size_t end_of_digits(std::string_view text, std::size_t from) {
  return std::min(text.find_first_not_of(digits, from), text.size());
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

SeriesName series_name_of(const PatternMatch& match, std::string series) {
  return {.series = std::move(series),
          .step = match.step.value_or(match.epoch.value_or(0)),
          .epoch = match.epoch,
          .rank = match.rank};
}

std::optional<SeriesName> find_in_table(std::string_view name, EntryType type,
                                        const std::function<bool(std::string_view)>& is_beside) {
  for (const NameLayout& layout : name_layouts()) {
    for (const std::string_view pattern : layout.names) {
      const bool has_type = pattern.ends_with('/') == (type == EntryType::folder);
      const auto match = has_type ? match_pattern(name, pattern, Widths::exact) : std::nullopt;
      // An asterisk stands for the run's name, which is the same in all of its checkpoints.
      if (!match || read_numbers(match->wildcards, false) || match->wildcards.find('=') != std::string::npos)
        continue;
      if (!layout.required_file.empty() && !(is_beside && is_beside(layout.required_file))) continue;
      SeriesName found = series_name_of(*match, series_of_pattern(layout.names[0], match->wildcards));
      found.layout = &layout;
      found.has_bare_number = layout.has_bare_number;
      return found;
    }
  }
  return std::nullopt;
}

}  // namespace

std::optional<SeriesName> recognize_name(std::string_view name, EntryType type,
                                         const std::function<bool(std::string_view)>& is_beside) {
  if (name.starts_with('.') || name.find("-of-") != std::string_view::npos) return std::nullopt;
  if (auto known = find_in_table(name, type, is_beside)) return known;
  const std::string_view extension = extension_of(name);
  const std::string_view stem = stem_of(name);
  if (extension.empty() && type == EntryType::file) return std::nullopt;
  auto found = read_numbers(stem, false);
  if (!found) found = read_numbers(stem, true);
  if (!found) return std::nullopt;
  found->series += extension;
  found->set = name;
  return found;
}

std::optional<SeriesName> recognize_by_pattern(std::string_view name, EntryType type,
                                               std::string_view pattern) {
  const auto match = match_pattern(name, pattern);
  if (!match || (pattern.ends_with('/') && type == EntryType::file)) return std::nullopt;
  SeriesName found = series_name_of(*match, std::string(pattern.substr(0, pattern.find('/'))));
  found.set = match->rank ? match->wildcards : name;
  return found;
}

const NameLayout* layout_of_series(std::string_view series) {
  const auto found = std::ranges::find(name_layouts(), series,
                                       [](const NameLayout& it) { return series_of_pattern(it.names[0]); });
  return found == name_layouts().end() ? nullptr : &*found;
}

bool is_same_line(std::string_view series, std::string_view other) {
  if (series == other) return true;
  const NameLayout *first = layout_of_series(series), *second = layout_of_series(other);
  return first && second && !first->copy.empty() && first->copy == second->copy;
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
  if (const NameLayout* layout = layout_of_series(series); layout && layout->copy == name) return true;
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

}  // namespace ckpt::internal
