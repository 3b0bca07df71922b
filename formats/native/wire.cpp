#include "formats/native/wire.hpp"

#include <cstring>

#include "formats/fail.hpp"

namespace ckpt::internal {

std::string file_header(std::string_view magic) {
  WireWriter writer{.bytes = std::string(magic)};
  writer.fixed64(format_version);  // the upper 32 bits are feature flags; none is defined yet
  return writer.bytes;
}

void check_file_header(std::string_view header, std::string_view magic) {
  if (!header.starts_with(magic)) fail(ErrorCode::damaged, "it does not start with {}", magic);
  const std::uint64_t word = WireReader(header.substr(magic.size())).fixed64();
  if (static_cast<std::uint32_t>(word) != format_version) {
    fail(ErrorCode::unsupported, "it has format version {}; use a newer libckpt", word & 0xFFFFFFFF);
  }
  if (word >> 32 != 0) {
    fail(ErrorCode::unsupported, "it needs the feature bits {:#x}; use a newer libckpt", word >> 32);
  }
}

bool is_plain_name(std::string_view name) {
  return !name.empty() && name.size() <= 255 && name != "." && name != ".." &&
         name.find_first_of(std::string_view("/\\\0", 3)) == std::string_view::npos;
}

void WireWriter::varint(std::uint64_t number) {
  for (; number >= 0x80; number >>= 7) bytes.push_back(static_cast<char>(number | 0x80));
  bytes.push_back(static_cast<char>(number));
}

void WireWriter::fixed64(std::uint64_t number) {
  bytes.append(reinterpret_cast<const char*>(&number), sizeof number);
}

void WireWriter::text(std::string_view text) {
  varint(text.size());
  bytes.append(text);
}

std::string_view WireReader::take(std::uint64_t size) {
  if (size > rest_.size()) fail(ErrorCode::damaged, "it ends too early");
  const std::string_view taken = rest_.substr(0, size);
  rest_.remove_prefix(size);
  return taken;
}

std::uint64_t WireReader::varint() {
  std::uint64_t number = 0;
  for (int shift = 0; shift < 64; shift += 7) {
    const auto byte = static_cast<std::uint8_t>(take(1).front());
    if (shift == 63 && byte > 1) break;
    number |= static_cast<std::uint64_t>(byte & 0x7F) << shift;
    if (byte < 0x80) return number;
  }
  fail(ErrorCode::damaged, "a number is too long");
}

std::uint64_t WireReader::fixed64() {
  std::uint64_t number = 0;
  std::memcpy(&number, take(sizeof number).data(), sizeof number);
  return number;
}

std::size_t WireReader::count(std::string_view things, std::uint64_t limit, std::size_t bytes_each) {
  const std::uint64_t claimed = varint();
  if (claimed > limit) fail(ErrorCode::damaged, "it claims {} {}; the limit is {}", claimed, things, limit);
  if (claimed > rest_.size() / bytes_each) {
    fail(ErrorCode::damaged, "it claims {} {} but is too short for them", claimed, things);
  }
  return claimed;
}

}  // namespace ckpt::internal
