#include <zlib.h>

#include <algorithm>

#include "formats/fail.hpp"
#include "formats/pt/zip.hpp"

namespace ckpt::internal {
namespace {

constexpr std::uint16_t zip_version = 45;
constexpr std::uint16_t sizes_follow_data = 0x0808;  // these flags also declare names to be UTF-8
constexpr std::uint32_t first_dos_day = 0x00210000;
constexpr std::uint16_t padding_extra = 0x4246;
constexpr std::uint64_t tensor_alignment = 64;

template <typename... Numbers>
std::string zip_record(Numbers... numbers) {
  std::string bytes;
  (append_number(bytes, numbers), ...);
  return bytes;
}

std::uint16_t u16(std::uint64_t number) {
  return static_cast<std::uint16_t>(std::min<std::uint64_t>(number, 0xffff));
}
std::uint32_t u32(std::uint64_t number) {
  return static_cast<std::uint32_t>(std::min<std::uint64_t>(number, zip::see_extra_64));
}

std::string directory_record(const ZipEntry& entry) {
  std::string wide;
  for (const std::uint64_t field : {entry.size, entry.size, entry.header_offset}) {
    if (field >= zip::see_extra_64) append_number(wide, field);
  }
  if (!wide.empty()) wide.insert(0, zip_record(zip::extra_64, u16(wide.size())));
  return zip_record(zip::directory_entry, zip_version, zip_version, sizes_follow_data, entry.method,
                    first_dos_day, entry.crc, u32(entry.size), u32(entry.size), u16(entry.name.size()),
                    u16(wide.size()), u16(0), u16(0), u16(0), u32(0), u32(entry.header_offset)) +
         entry.name + wide;
}

}  // namespace

void ZipWriter::write(ByteSpan bytes) {
  sink_(bytes);
  position_ += bytes.size();
}

void ZipWriter::add(std::string name, std::uint64_t size, const std::function<void(const Sink&)>& fill) {
  ZipEntry entry{.name = std::move(name), .size = size, .header_offset = position_};
  const bool is_large = size >= zip::see_extra_64;
  std::string extras = is_large ? zip_record(zip::extra_64, u16(16), size, size) : "";
  const std::uint64_t padding =
      -(position_ + zip::local_header_bytes + entry.name.size() + extras.size() + 4) % tensor_alignment;
  extras += zip_record(padding_extra, u16(padding)) + std::string(padding, 'Z');
  const std::uint32_t stated_size = is_large ? zip::see_extra_64 : 0;
  write(bytes_of(zip_record(zip::local_header, zip_version, sizes_follow_data, entry.method, first_dos_day,
                            u32(0), stated_size, stated_size, u16(entry.name.size()), u16(extras.size())) +
                 entry.name + extras));
  fill([&](ByteSpan bytes) {
    if (!bytes.empty())
      entry.crc = u32(crc32_z(entry.crc, reinterpret_cast<const Bytef*>(bytes.data()), bytes.size()));
    write(bytes);
  });
  write(bytes_of(zip_record(zip::data_descriptor, entry.crc) +
                 (is_large ? zip_record(size, size) : zip_record(u32(size), u32(size)))));
  entries_.push_back(std::move(entry));
}

void ZipWriter::add(std::string name, std::string_view content) {
  add(std::move(name), content.size(), [&](const Sink& sink) { sink(bytes_of(content)); });
}

void ZipWriter::finish() {
  const std::uint64_t start = position_, count = entries_.size();
  for (const ZipEntry& entry : entries_) write(bytes_of(directory_record(entry)));
  const std::uint64_t end = position_;
  write(bytes_of(zip_record(zip::directory_end_64, std::uint64_t{44}, zip_version, zip_version, u32(0),
                            u32(0), count, count, end - start, start) +
                 zip_record(zip::directory_locator_64, u32(0), end, u32(1)) +
                 zip_record(zip::directory_end, u16(0), u16(0), u16(count), u16(count), u32(end - start),
                            u32(start), u16(0))));
}

}  // namespace ckpt::internal
