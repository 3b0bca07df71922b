#pragma once

#include <cstdint>
#include <string>
#include <string_view>

// The basic encodings of the binary files: their header, integers and text.
namespace ckpt::internal {

inline constexpr std::uint32_t format_version = 1;
inline constexpr std::size_t file_header_bytes = 16;

// A binary file starts with its magic string, the format version and the features that a reader needs.
std::string file_header(std::string_view magic);
void check_file_header(std::string_view header, std::string_view magic);

// Returns whether `name` names a direct child of a folder, so that it can't lead outside that folder.
bool is_plain_name(std::string_view name);

class WireWriter {
 public:
  void varint(std::uint64_t number);
  void fixed64(std::uint64_t number);
  void text(std::string_view text);

  std::string bytes;
};

// Reads what a WireWriter wrote. It throws ErrorCode::damaged rather than read past the end.
class WireReader {
 public:
  explicit WireReader(std::string_view bytes) : rest_(bytes) {}

  std::uint64_t varint();
  std::uint64_t fixed64();
  std::string_view text() { return take(varint()); }

  // Reads the number of items that follow, each of which takes at least `bytes_each` bytes. It refuses a
  // count that is over `limit` or too large for the remaining input, so a false count can't cause a huge
  // allocation.
  std::size_t count(std::string_view things, std::uint64_t limit, std::size_t bytes_each = 1);

  std::size_t remaining() const { return rest_.size(); }

 private:
  std::string_view take(std::uint64_t size);

  std::string_view rest_;
};

}  // namespace ckpt::internal
