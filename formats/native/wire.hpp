#pragma once

#include <cstdint>
#include <string>
#include <string_view>

// The primitives of the binary files.
namespace ckpt::internal {

inline constexpr std::uint32_t format_version = 1;
inline constexpr std::size_t file_header_bytes = 16;

// Magic, version and required features.
std::string file_header(std::string_view magic);
void check_file_header(std::string_view header, std::string_view magic);

// A name for a file or folder right inside another: nothing that could lead elsewhere.
bool is_plain_name(std::string_view name);

class WireWriter {
 public:
  void varint(std::uint64_t number);
  void fixed64(std::uint64_t number);
  void text(std::string_view text);

  std::string bytes;
};

// Throws ErrorCode::damaged rather than read past the end.
class WireReader {
 public:
  explicit WireReader(std::string_view bytes) : rest_(bytes) {}

  std::uint64_t varint();
  std::uint64_t fixed64();
  std::string_view text() { return take(varint()); }

  // The number of things that follow, each of `bytes_each` or more. So no claim makes us allocate more
  // than the input backs.
  std::size_t count(std::string_view things, std::uint64_t limit, std::size_t bytes_each = 1);

  std::size_t remaining() const { return rest_.size(); }

 private:
  std::string_view take(std::uint64_t size);

  std::string_view rest_;
};

}  // namespace ckpt::internal
