#pragma once

#include <fmt/format.h>

#include <string>
#include <string_view>

#include "api/text.hpp"

namespace ckpt::cli {

// Escapes text for an HTML element or attribute. All text that comes from a run must pass through here.
inline std::string html_text(std::string_view text) {
  std::string escaped;
  for (const char character : internal::escape_for_terminal(text)) {
    const bool is_markup = std::string_view("&<>\"'").find(character) != std::string_view::npos;
    escaped += is_markup ? fmt::format("&#{};", static_cast<int>(character)) : std::string(1, character);
  }
  return escaped;
}

}  // namespace ckpt::cli
