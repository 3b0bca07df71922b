#pragma once

#include <string>
#include <string_view>

namespace ckpt::internal {

// Makes text safe for a terminal: control characters, direction overrides and bytes that are not UTF-8
// become \xNN. Everything else, accents included, stays as it is.
std::string escape_for_terminal(std::string_view text);

// Returns whether `text` is valid UTF-8. `with_surrogates` also accepts surrogates, which Python's strings
// may hold.
bool is_utf8(std::string_view text, bool with_surrogates = false);

// Returns the number of code points in UTF-8 text.
std::size_t character_count(std::string_view text);

}  // namespace ckpt::internal
