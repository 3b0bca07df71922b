#pragma once

#include <string>
#include <vector>

#include "formats/foreign/byte_source.hpp"

// The zip container of torch.save. It is implemented here because zip libraries can't read at any offset
// within an entry, or write aligned entries from front to back.
namespace ckpt::internal {

namespace zip {
inline constexpr std::uint32_t local_header = 0x04034b50;
inline constexpr std::uint32_t data_descriptor = 0x08074b50;
inline constexpr std::uint32_t directory_entry = 0x02014b50;
inline constexpr std::uint32_t directory_end = 0x06054b50;
inline constexpr std::uint32_t directory_end_64 = 0x06064b50;
inline constexpr std::uint32_t directory_locator_64 = 0x07064b50;
inline constexpr std::uint16_t extra_64 = 1;
inline constexpr std::uint32_t see_extra_64 = 0xffffffff;
inline constexpr std::uint64_t local_header_bytes = 30;
}  // namespace zip

struct ZipEntry {
  std::string name;
  std::uint16_t method = 0;
  std::uint32_t crc = 0;
  std::uint64_t stored_size = 0;
  std::uint64_t size = 0;
  std::uint64_t header_offset = 0;
};

std::vector<ZipEntry> read_zip_directory(const Source& archive);
Source open_zip_entry(const Source& archive, const ZipEntry& entry);
std::uint32_t crc_of(ByteSource& content, const Tick& tick);

// Writes an archive to a sink in one pass, without seeking. The archive is complete after finish().
class ZipWriter {
 public:
  explicit ZipWriter(Sink sink) : sink_(std::move(sink)) {}

  // `fill` must write exactly `size` bytes. They are not compressed, and start at a multiple of 64.
  void add(std::string name, std::uint64_t size, const std::function<void(const Sink&)>& fill);
  void add(std::string name, std::string_view content);
  void finish();

 private:
  void write(ByteSpan bytes);

  Sink sink_;
  std::uint64_t position_ = 0;
  std::vector<ZipEntry> entries_;
};

}  // namespace ckpt::internal
