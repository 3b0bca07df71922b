#pragma once

#include <fmt/format.h>

#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "api/text.hpp"
#include "ckpt/error.hpp"
#include "command.hpp"

// Results go to stdout and messages to stderr. All text is escaped on its way there.
namespace ckpt::cli {

using internal::format_size;

void print_line(std::string_view text);
void print_error(std::string_view message) noexcept;
void print_warning(std::string_view message);
void print_note(std::string_view message);
void print_log(LogLevel level, std::string_view message);  // A Logger that also shows what is only info.

// Throws if stdout could not take what was printed.
void flush_output();

Exit exit_for(const Error& error);

// Returns a text such as "1 checkpoint" or "3 checkpoints".
std::string counted(std::size_t count, std::string_view thing);

// Collects rows of text, and prints them in aligned columns.
class Table {
 public:
  // A heading that starts with '>' makes its column right-aligned. If all headings are empty, no heading line
  // is printed.
  explicit Table(std::vector<std::string> headings);

  void add(std::vector<std::string> cells);
  void print() const;

 private:
  std::vector<bool> right_aligned_;
  std::vector<std::vector<std::string>> rows_;
};

}  // namespace ckpt::cli
