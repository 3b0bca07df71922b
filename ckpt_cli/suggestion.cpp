#include "suggestion.hpp"

#include <algorithm>
#include <map>
#include <numeric>
#include <utility>
#include <vector>

#include "api/files.hpp"
#include "api/text.hpp"

namespace ckpt::cli {
namespace {

std::size_t edit_distance(std::string_view first, std::string_view second) {
  std::vector<std::size_t> row(second.size() + 1);
  std::iota(row.begin(), row.end(), 0);
  for (const char character : first) {
    std::size_t diagonal = row[0]++;
    for (std::size_t next = 1; next < row.size(); ++next) {
      const std::size_t cost =
          std::min({row[next] + 1, row[next - 1] + 1, diagonal + (character == second[next - 1] ? 0 : 1)});
      diagonal = std::exchange(row[next], cost);
    }
  }
  return row.back();
}

// Returns an empty string if no command is close.
std::string command_like(const std::string& word, const Reference& reference) {
  const std::map<std::string, std::string> other_words{
      {"ls", "list"},          {"show", "inspect"}, {"info", "inspect"},   {"check", "verify"},
      {"rm", "prune"},         {"delete", "prune"}, {"clean", "prune"},    {"gc", "prune"},
      {"restore", "rollback"}, {"clone", "fork"},   {"convert", "export"}, {"help", "--help"},
      {"version", "--version"}};
  if (other_words.contains(word)) return other_words.at(word);
  constexpr std::size_t most_edits = 2;
  std::pair<std::size_t, std::string> closest{most_edits + 1, ""};
  for (const CommandReference& command : reference) {
    const std::string& name = command.help.name;
    const std::size_t distance = word.size() > 1 && name.starts_with(word) ? 0 : edit_distance(word, name);
    // Two swapped letters are a likelier slip than two wrong ones.
    const bool is_closer =
        distance < closest.first || (distance <= most_edits && std::ranges::is_permutation(word, name));
    if (is_closer && distance < word.size()) closest = {distance, name};
  }
  return closest.second;
}

}  // namespace

void check_command_name(const std::string& word, const Reference& reference) {
  if (std::ranges::any_of(reference, [&](const CommandReference& it) { return it.help.name == word; }))
    return;
  std::string meant = command_like(internal::lowercase(word), reference);
  if (meant.empty() && !word.empty() && internal::path_exists(word)) meant = "list " + word;
  internal::fail(ErrorCode::invalid_argument, "'{}' is not a command; {}", word,
                 meant.empty() ? "see `ckpt --help`" : fmt::format("did you mean `ckpt {}`?", meant));
}

}  // namespace ckpt::cli
