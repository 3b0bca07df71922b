#include "formats/text/escape.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <bit>
#include <cstdint>

namespace ckpt::internal {
namespace {

bool is_continuation(char byte) { return (byte & 0xC0) == 0x80; }

struct Character {
  std::uint32_t code = 0;
  std::size_t length = 0;  // 0 if the bytes are not UTF-8

  bool is_surrogate() const { return code >= 0xD800 && code <= 0xDFFF; }
};

Character first_character(std::string_view text) {
  const auto lead = static_cast<std::uint8_t>(text.front());
  if (lead < 0x80) return {lead, 1};
  const auto length = static_cast<std::size_t>(std::countl_one(lead));
  if (length < 2 || length > 4 || length > text.size()) return {};
  std::uint32_t code = lead & (0x7FU >> length);
  for (const char byte : text.substr(1, length - 1)) {
    if (!is_continuation(byte)) return {};
    code = code << 6 | (byte & 0x3F);
  }
  constexpr std::array<std::uint32_t, 3> lowest{0x80, 0x800, 0x10000};
  return code >= lowest[length - 2] && code <= 0x10FFFF ? Character{code, length} : Character{};
}

// Returns the length in bytes of the first character of `text`, or 0 if it is not safe to print.
std::size_t printable_length(std::string_view text) {
  const Character character = first_character(text);
  const std::uint32_t code = character.code;
  const bool is_control = code < 0x20 || (code >= 0x7F && code < 0xA0);
  const bool moves_text = (code >= 0x2028 && code <= 0x202E) || (code >= 0x2066 && code <= 0x2069);
  return is_control || moves_text || character.is_surrogate() ? 0 : character.length;
}

}  // namespace

std::string escape_for_terminal(std::string_view text) {
  std::string escaped;
  while (!text.empty()) {
    const std::size_t length = printable_length(text);
    escaped += length > 0 ? std::string(text.substr(0, length))
                          : fmt::format("\\x{:02x}", static_cast<std::uint8_t>(text.front()));
    text.remove_prefix(std::max<std::size_t>(length, 1));
  }
  return escaped;
}

bool is_utf8(std::string_view text, bool with_surrogates) {
  while (!text.empty()) {
    const Character character = first_character(text);
    if (character.length == 0 || (character.is_surrogate() && !with_surrogates)) return false;
    text.remove_prefix(character.length);
  }
  return true;
}

std::size_t character_count(std::string_view text) {
  return text.size() - static_cast<std::size_t>(std::ranges::count_if(text, is_continuation));
}

}  // namespace ckpt::internal
