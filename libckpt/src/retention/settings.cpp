#include "retention/settings.hpp"

#include <algorithm>
#include <array>
#include <chrono>
#include <cstdint>
#include <optional>
#include <utility>

#include "formats/fail.hpp"
#include "formats/text/escape.hpp"
#include "formats/text/units.hpp"

namespace ckpt::internal {
namespace {

std::string to_text(std::int64_t count) { return std::to_string(count); }
std::string to_text(std::uint64_t bytes) { return format_exact_size(bytes); }
std::string to_text(const std::string& name) { return name; }
std::string to_text(BestMode mode) { return mode == BestMode::min ? "min" : "max"; }

std::string to_text(std::chrono::seconds time) {
  return time.count() < 0 ? fmt::format("{}s", time.count()) : format_duration(time);
}

void from_text(std::string_view text, std::int64_t& count) { count = parse_count(text); }
void from_text(std::string_view text, std::uint64_t& bytes) { bytes = parse_size(text); }
void from_text(std::string_view text, std::chrono::seconds& time) { time = parse_duration(text); }

void from_text(std::string_view text, std::string& name) {
  name = text;
  if (name.empty() || escape_for_terminal(name) != name) {
    fail(ErrorCode::invalid_argument, "'{}' is not a metric's name", text);
  }
}

void from_text(std::string_view text, BestMode& mode) {
  const std::string word = lowercase(trim(text));
  if (word != "min" && word != "max") fail(ErrorCode::invalid_argument, "'{}' is neither min nor max", text);
  mode = word == "min" ? BestMode::min : BestMode::max;
}

template <auto Field>
constexpr Setting setting(std::string_view name, std::string_view value_name, std::string_view help) {
  return {name, value_name, help,
          [](const Retention& policy) {
            return policy.*Field ? std::optional(to_text(*(policy.*Field))) : std::nullopt;
          },
          [](Retention& policy, std::string_view text) { from_text(text, (policy.*Field).emplace()); }};
}

constexpr std::array settings{
    setting<&Retention::keep_last>("keep_last", "N", "Keep the newest N checkpoints"),
    setting<&Retention::major_every>("major_every", "N",
                                     "Keep every step that is a multiple of N, as a major checkpoint"),
    setting<&Retention::keep_major>("keep_major", "N",
                                    "Keep only the newest N major checkpoints (default: all)"),
    setting<&Retention::keep_emergency>("keep_emergency", "N",
                                        "Keep the newest N emergency checkpoints (default: 2)"),
    setting<&Retention::keep_best>("keep_best", "N",
                                   "Keep the N checkpoints with the best value of --best-metric"),
    setting<&Retention::best_metric>("best_metric", "NAME",
                                     "The metric that decides which checkpoint is best (default: loss)"),
    setting<&Retention::best_mode>("best_mode", "min|max",
                                   "Whether the metric's lowest or highest value is best (default: min)"),
    setting<&Retention::keep_within>("keep_within", "TIME",
                                     "Keep all checkpoints that were saved within this time of the newest"),
    setting<&Retention::keep_abandoned_for>("keep_abandoned_for", "TIME",
                                            "Keep what a rollback has abandoned for this long (default: 7d)"),
    setting<&Retention::max_bytes>(
        "max_bytes", "SIZE",
        "Delete abandoned, emergency and then minor checkpoints to stay under this size"),
    setting<&Retention::keep_spikes>(
        "keep_spikes", "N", "Keep the last good checkpoint before each of N loss spikes (default: 3)"),
    setting<&Retention::keep_local>("keep_local", "N",
                                    "With a mirror, keep only the newest N checkpoints on the local disk"),
};

}  // namespace

std::span<const Setting> all_settings() { return settings; }

const Setting& setting_named(std::string_view name) {
  std::string plain(name);
  std::ranges::replace(plain, '-', '_');
  std::string known;
  for (const Setting& setting : settings) {
    if (setting.name == plain) return setting;
    known += fmt::format("{}{}", known.empty() ? "" : ", ", setting.name);
  }
  fail(ErrorCode::invalid_argument, "there is no setting '{}'; the settings are {}", name, known);
}

Settings to_settings(const Retention& policy) {
  Settings texts;
  for (const Setting& setting : settings) {
    if (auto text = setting.get(policy)) texts.emplace(setting.name, std::move(*text));
  }
  return texts;
}

Retention from_settings(const Settings& texts) {
  Retention policy;
  for (const auto& [name, text] : texts) with_context(name, [&] { setting_named(name).set(policy, text); });
  return policy;
}

Retention overridden(const Retention& base, const Retention& changes) {
  Settings merged = to_settings(changes);
  merged.merge(to_settings(base));
  return from_settings(merged);
}

}  // namespace ckpt::internal
