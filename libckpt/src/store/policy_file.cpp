#include "store/policy_file.hpp"

#include <cstdint>
#include <string>
#include <string_view>

#include "base/names.hpp"
#include "formats/fail.hpp"
#include "retention/policy_text.hpp"

namespace ckpt::internal {
namespace {

constexpr std::uint64_t max_policy_bytes = std::uint64_t{64} << 10;

std::optional<std::string> read_text(const Context& context) {
  const auto text = read_file(*context.fs, context.directory / policy_name, max_policy_bytes);
  return text == "" ? std::nullopt : text;
}

Retention parse(const Context& context, std::string_view text) {
  return with_context((context.directory / policy_name).native(), [&] { return parse_policy(text); });
}

// If the file does not parse, the settings that are about to be replaced are commented out, since the fault
// may be in them.
std::string text_to_edit(const Context& context, const std::vector<std::string>& replaced) {
  std::string text = read_text(context).value_or(policy_preamble());
  try {
    parse_policy(text);
    return text;
  } catch (const Error&) {
    return with_settings_commented_out(text, replaced);
  }
}

std::string value_in(const Settings& settings, std::string_view name) {
  const auto found = settings.find(name);
  return found == settings.end() ? "" : found->second;
}

std::string shown(const std::string& value) { return value.empty() ? "not set" : value; }

}  // namespace

bool has_policy_file(const Context& context) {
  const auto status = context.fs->status(context.directory / policy_name);
  return status && (status->size > 0 || read_text(context));
}

Retention read_policy(const Context& context) { return parse(context, read_text(context).value_or("")); }

Retention read_policy_to_change(const Context& context, const std::vector<std::string>& replaced) {
  return parse(context, text_to_edit(context, replaced));
}

void write_policy(const Context& context, const Retention& policy, const std::vector<std::string>& replaced) {
  const std::string after = rewrite_policy(text_to_edit(context, replaced), policy);
  if (parse(context, after) != policy) {
    fail(ErrorCode::invalid_argument, "the policy can't be written into {}; edit it by hand", policy_name);
  }
  replace_file(*context.fs, context.directory / policy_name, after);
}

Retention merge_trainer_policy(const Context& context, const Settings& wanted,
                               const std::optional<Settings>& last_time, bool is_new_run) {
  const auto text = read_text(context);
  Settings merged = text ? to_settings(parse(context, *text)) : wanted;
  for (const Setting& setting : all_settings()) {
    const std::string in_code = value_in(wanted, setting.name);
    const std::string in_file = value_in(merged, setting.name);
    if (in_code == in_file) continue;
    // The file wins if the trainer's option is the same as last time. With no record of last time, any
    // setting in the file is taken to be the operator's, and wins too.
    if (last_time ? in_code == value_in(*last_time, setting.name) : !in_file.empty()) {
      context.log.write(in_code.empty() ? LogLevel::info : LogLevel::warning,
                        fmt::format("{} is {} in {} and {} in the trainer's options; the file's value "
                                    "applies, because it was changed last",
                                    setting.name, shown(in_file), policy_name, shown(in_code)));
      continue;
    }
    context.log.write(is_new_run && in_file.empty() ? LogLevel::info : LogLevel::warning,
                      fmt::format("{} was {} in {} and is now {}, to match the trainer's options",
                                  setting.name, shown(in_file), policy_name, shown(in_code)));
    merged.erase(std::string(setting.name));
    if (!in_code.empty()) merged.emplace(setting.name, in_code);
  }
  const Retention policy = from_settings(merged);
  if (!text || policy != parse(context, *text)) write_policy(context, policy);
  return policy;
}

}  // namespace ckpt::internal
