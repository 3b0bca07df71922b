#include "output.hpp"

#include <unistd.h>

#include <algorithm>
#include <cstdio>
#include <cstdlib>
#include <exception>
#include <utility>

#include "api/text.hpp"

namespace ckpt::cli {

using internal::character_count;
using internal::escape_for_terminal;

namespace {

bool wants_colour() {
  const char* terminal = std::getenv("TERM");
  return isatty(STDOUT_FILENO) && !std::getenv("NO_COLOR") && terminal &&
         std::string_view(terminal) != "dumb";
}

void print_message(std::string_view prefix, std::string_view message) {
  std::fflush(stdout);
  std::fputs(fmt::format("ckpt: {}{}\n", prefix, escape_for_terminal(message)).c_str(), stderr);
}

}  // namespace

void print_line(std::string_view text) { std::puts(escape_for_terminal(text).c_str()); }
void print_warning(std::string_view message) { print_message("warning: ", message); }

void print_error(std::string_view message) noexcept {
  try {
    print_message("", message);
  } catch (const std::exception&) {
    std::fputs("ckpt: out of memory\n", stderr);
  }
}

void print_note(std::string_view message) { print_message("", message); }

void print_log(LogLevel level, std::string_view message) {
  (level == LogLevel::info ? print_note : print_warning)(message);
}

void flush_output() {
  if (std::fflush(stdout) != 0 || std::ferror(stdout))
    throw Error(ErrorCode::io, "can't write to standard output");
}

Exit exit_for(const Error& error) {
  if (error.code() == ErrorCode::invalid_argument) return Exit::usage;
  if (error.code() == ErrorCode::damaged) return Exit::damaged;
  return error.code() == ErrorCode::busy ? Exit::busy : Exit::failed;
}

std::string counted(std::size_t count, std::string_view thing) {
  return fmt::format("{} {}{}", count, thing, count == 1 ? "" : "s");
}

Table::Table(std::vector<std::string> headings) {
  for (std::string& heading : headings) {
    right_aligned_.push_back(heading.starts_with('>'));
    if (right_aligned_.back()) heading.erase(0, 1);
  }
  rows_.push_back(std::move(headings));
}

void Table::add(std::vector<std::string> cells) {
  for (std::string& cell : cells) cell = escape_for_terminal(cell);
  rows_.push_back(std::move(cells));
}

void Table::print() const {
  std::vector<std::size_t> widths(right_aligned_.size());
  for (const auto& row : rows_) {
    for (std::size_t column = 0; column < row.size(); ++column)
      widths[column] = std::max(widths[column], character_count(row[column]));
  }
  for (const auto& row : rows_) {
    std::string line;
    for (std::size_t column = 0; column < row.size(); ++column) {
      const std::string padding(widths[column] - character_count(row[column]), ' ');
      line += (right_aligned_[column] ? padding + row[column] : row[column] + padding) + "  ";
    }
    line.erase(line.find_last_not_of(' ') + 1);
    if (line.empty()) continue;
    std::puts((&row == &rows_.front() && wants_colour() ? "\033[1m" + line + "\033[0m" : line).c_str());
  }
}

}  // namespace ckpt::cli
