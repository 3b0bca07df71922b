#include "retention/policy_text.hpp"

#define TOML_HEADER_ONLY 1
#define TOML_ENABLE_FORMATTERS 0
#define TOML_MAX_NESTED_VALUES 16
#include <toml++/toml.h>

#include <algorithm>
#include <cstddef>
#include <map>
#include <utility>
#include <vector>

#include "formats/fail.hpp"
#include "formats/text/units.hpp"

namespace ckpt::internal {
namespace {

constexpr std::string_view byte_order_mark = "\xEF\xBB\xBF";

struct Found {
  Retention policy;
  std::map<std::string_view, toml::source_region> places;
};

std::string text_of(const toml::node& node) {
  if (const auto* text = node.as_string()) return text->get();
  if (const auto* integer = node.as_integer()) return std::to_string(integer->get());
  if (const auto* real = node.as_floating_point()) return fmt::format("{}", real->get());
  fail(ErrorCode::invalid_argument, "it needs a number or quoted text");
}

// Splits the text into lines, which keep their line endings.
std::vector<std::string> lines_of(std::string_view text) {
  std::vector<std::string> lines;
  while (!text.empty()) {
    const std::size_t size = std::min(text.find('\n'), text.size() - 1) + 1;
    lines.emplace_back(text.substr(0, size));
    text.remove_prefix(size);
  }
  return lines;
}

// Checks a line's characters outside quotes and comments. Returns the problem, or an empty string if there is
// none.
std::string_view line_problem(std::string_view line) {
  char quote = 0;
  bool in_value = false;
  std::size_t start = 0;  // Where the key starts, or the value once `in_value` is set.
  for (std::size_t at = 0; at < line.size() && (quote || line[at] != '#'); ++at) {
    const char character = line[at];
    if (quote) {
      if (character == '\\' && quote == '"') ++at;
      if (character == quote) quote = 0;
    } else if (character == '"' || character == '\'') {
      if (line.substr(at, 3) == std::string(3, character))
        return "triple quotes are not allowed; write the value on one line, in one pair of quotes";
      if (line.find_first_not_of(" \t", start) != at)
        return "there is a quotation mark in the middle of a word";
      quote = character;
    } else if (character & 0x80) {
      return "outside quotes only ASCII is allowed; is there a no-break space, or a curly quotation mark?";
    } else if (character == '[' || character == '{' || (character == '.' && !in_value)) {
      return "tables, arrays and dotted names are not allowed; write each setting as name = value";
    }
    if (!quote && character == '=' && !std::exchange(in_value, true)) start = at + 1;
  }
  return {};
}

// A policy has no tables or arrays. Refusing them before parsing keeps the parser's recursion shallow. The
// check also keeps out some characters on which toml++ 3.3 has undefined behaviour.
void check_lines(std::string_view text) {
  if (text.find('\0') != std::string_view::npos) {
    fail(ErrorCode::invalid_argument, "line 1: this is not UTF-8 text, perhaps UTF-16; save it as UTF-8");
  }
  std::size_t number = 0;
  for (const std::string& line : lines_of(text)) {
    ++number;
    const std::string_view problem = line_problem(line);
    if (!problem.empty()) fail(ErrorCode::invalid_argument, "line {}: {}", number, problem);
  }
}

Found find_settings(std::string_view text) {
  while (text.starts_with(byte_order_mark)) text.remove_prefix(byte_order_mark.size());
  check_lines(text);
  toml::table table;
  try {
    table = toml::parse(text);
  } catch (const toml::parse_error& error) {
    fail(ErrorCode::invalid_argument,
         "line {}: {}; write name = value, with sizes, times and names in quotes", error.source().begin.line,
         error.description());
  }
  Found found;
  std::map<std::size_t, std::string_view> keys_by_line;
  for (const auto& [key, node] : table) keys_by_line[key.source().begin.line] = key.str();
  for (const auto& [line, key] : keys_by_line) {
    const toml::node& node = table.at(key);
    with_context(fmt::format("line {}", line), [&] {
      const Setting& setting = setting_named(key);
      if (!found.places.emplace(setting.name, node.source()).second) {
        fail(ErrorCode::invalid_argument, "{} is set twice", setting.name);
      }
      with_context(setting.name, [&] { setting.set(found.policy, text_of(node)); });
    });
  }
  return found;
}

std::string assignment(const Setting& setting, const std::string& value) {
  if (setting.value_name == "N") return fmt::format("{} = {}", setting.name, value);
  std::string escaped;
  for (const char character : value) {
    if (character == '"' || character == '\\') escaped += '\\';
    escaped += character;
  }
  return fmt::format("{} = \"{}\"", setting.name, escaped);
}

// Returns the rest of the line from `column` on. Columns count UTF-8 characters, starting at 1.
std::string tail_of(const std::string& line, std::size_t column) {
  std::size_t position = 0;
  for (; position < line.size(); ++position) {
    if ((line[position] & 0xC0) != 0x80 && --column == 0) break;
  }
  return line.substr(position);
}

}  // namespace

Retention parse_policy(std::string_view text) { return find_settings(text).policy; }

std::string rewrite_policy(std::string_view text, const Retention& policy) {
  const Found found = find_settings(text);
  std::string result(text.starts_with(byte_order_mark) ? byte_order_mark : "");
  while (text.starts_with(byte_order_mark)) text.remove_prefix(byte_order_mark.size());
  const std::string line_end = text.find("\r\n") == std::string_view::npos ? "\n" : "\r\n";
  std::vector<std::string> lines = lines_of(text);
  if (!lines.empty() && !lines.back().ends_with('\n')) lines.back() += line_end;

  for (const Setting& setting : all_settings()) {
    const auto value = setting.get(policy);
    if (value == setting.get(found.policy)) continue;
    const auto place = found.places.find(setting.name);
    if (place == found.places.end()) {
      if (value) lines.push_back(assignment(setting, *value) + line_end);
      continue;
    }
    const auto& [begin, end, path] = place->second;
    const std::string tail = tail_of(lines.at(end.line - 1), end.column);
    lines.at(begin.line - 1).clear();
    if (value) {
      lines.at(begin.line - 1) = assignment(setting, *value) + tail;
    } else if (!trim(tail).empty()) {
      lines.at(begin.line - 1) = std::string(trim(tail)) + line_end;
    }
  }
  for (const std::string& line : lines) result += line;
  return result;
}

std::string with_settings_commented_out(std::string_view text, const std::vector<std::string>& names) {
  std::string result(text.starts_with(byte_order_mark) ? byte_order_mark : "");
  for (const std::string& line : lines_of(text.substr(result.size()))) {
    std::string key(trim(std::string_view(line).substr(0, line.find('='))));
    std::ranges::replace(key, '-', '_');
    if (std::ranges::count(names, key) > 0) result += "# ";
    result += line;
  }
  return result;
}

std::string policy_preamble() {
  return "# Which checkpoints of this run are kept. You may edit this, also while a trainer runs.\n"
         "# With no setting, nothing is deleted. `ckpt policy --help` lists the settings.\n";
}

}  // namespace ckpt::internal
