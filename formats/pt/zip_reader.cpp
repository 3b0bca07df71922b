#include <zlib.h>

#include <algorithm>

#include "formats/fail.hpp"
#include "formats/native/limits.hpp"
#include "formats/pt/zip.hpp"

namespace ckpt::internal {
namespace {

// Decompresses a zip entry as it is read. A read at an earlier offset starts again from the beginning, which
// is rare because PyTorch does not compress tensors.
class InflatedSource final : public ByteSource {
 public:
  InflatedSource(Source stored, std::uint64_t size) : stored_(std::move(stored)), size_(size) {}
  std::uint64_t size() const override { return size_; }

 private:
  struct Stream : z_stream {
    Stream() : z_stream{} {
      if (inflateInit2(this, -MAX_WBITS) != Z_OK) throw std::bad_alloc();
    }
    Stream(const Stream&) = delete;
    Stream& operator=(const Stream&) = delete;
    ~Stream() { inflateEnd(this); }

    std::string input;
  };

  void read_within(std::uint64_t offset, std::span<std::byte> buffer) override {
    if (!stream_ || offset < stream_->total_out) stream_ = std::make_unique<Stream>();
    for (Bytes skipped; stream_->total_out < offset;) {
      skipped.resize(std::min<std::uint64_t>(offset - stream_->total_out, 1 << 16));
      inflate_into(skipped);
    }
    inflate_into(buffer);
    if (stream_->total_out == size_) stream_.reset();
  }

  void inflate_into(std::span<std::byte> buffer) {
    while (!buffer.empty()) {
      if (stream_->avail_in == 0) {
        stream_->input = stored_->text(stream_->total_in,
                                       std::min<std::uint64_t>(stored_->size() - stream_->total_in, 1 << 15));
        stream_->next_in = reinterpret_cast<Bytef*>(stream_->input.data());
        stream_->avail_in = static_cast<uInt>(stream_->input.size());
      }
      const auto room = static_cast<uInt>(std::min<std::size_t>(buffer.size(), 1 << 30));
      stream_->next_out = reinterpret_cast<Bytef*>(buffer.data());
      stream_->avail_out = room;
      const int status = inflate(stream_.get(), Z_NO_FLUSH);
      buffer = buffer.subspan(room - stream_->avail_out);
      if (status != Z_OK && (status != Z_STREAM_END || !buffer.empty()))
        fail(ErrorCode::damaged, "a compressed entry of its zip archive is broken");
    }
  }

  Source stored_;
  std::uint64_t size_;
  std::unique_ptr<Stream> stream_;
};

struct ZipDirectory {
  std::uint64_t entries;
  std::uint64_t offset;
};

ZipDirectory find_zip_directory(const Source& archive) {
  constexpr std::uint64_t end_bytes = 22, locator_bytes = 20, longest_comment = 65535;
  const std::uint64_t from = archive->size() - std::min(archive->size(), end_bytes + longest_comment);
  const std::string tail = archive->text(from, archive->size() - from);
  const std::size_t found =
      tail.size() < end_bytes ? std::string::npos : tail.rfind("PK\5\6", tail.size() - end_bytes);
  if (found == std::string::npos)
    fail(ErrorCode::damaged, "it is truncated: the zip archive has no directory at its end, after {} bytes",
         archive->size());
  const std::uint64_t end = from + found;
  if (end < locator_bytes || archive->number<std::uint32_t>(end - locator_bytes) != zip::directory_locator_64)
    return {archive->number<std::uint16_t>(end + 10), archive->number<std::uint32_t>(end + 16)};
  const auto end_64 = archive->number<std::uint64_t>(end - locator_bytes + 8);
  if (archive->number<std::uint32_t>(end_64) != zip::directory_end_64)
    fail(ErrorCode::damaged, "its ZIP64 record is broken");
  return {archive->number<std::uint64_t>(end_64 + 32), archive->number<std::uint64_t>(end_64 + 48)};
}

void apply_zip_extras(ZipEntry& entry, std::string extras) {
  for (Cursor cursor(source_of(std::move(extras))); cursor.remaining() >= 4;) {
    const auto kind = cursor.number<std::uint16_t>();
    const auto size = cursor.number<std::uint16_t>();
    if (kind != zip::extra_64) {
      cursor.skip(size);
      continue;
    }
    for (std::uint64_t* field : {&entry.size, &entry.stored_size, &entry.header_offset}) {
      if (*field == zip::see_extra_64) *field = cursor.number<std::uint64_t>();
    }
    return;
  }
}

ZipEntry read_zip_entry(Cursor& cursor) {
  if (cursor.number<std::uint32_t>() != zip::directory_entry)
    fail(ErrorCode::damaged, "its zip directory is broken");
  cursor.skip(4);
  const bool is_encrypted = cursor.number<std::uint16_t>() & 1;
  ZipEntry entry{.name = {}, .method = cursor.number<std::uint16_t>()};
  cursor.skip(4);
  entry.crc = cursor.number<std::uint32_t>();
  entry.stored_size = cursor.number<std::uint32_t>();
  entry.size = cursor.number<std::uint32_t>();
  const auto name_bytes = cursor.number<std::uint16_t>();
  const auto extra_bytes = cursor.number<std::uint16_t>();
  const auto comment_bytes = cursor.number<std::uint16_t>();
  cursor.skip(8);
  entry.header_offset = cursor.number<std::uint32_t>();
  entry.name = cursor.take(name_bytes);
  apply_zip_extras(entry, std::string(cursor.take(extra_bytes)));
  cursor.skip(comment_bytes);
  if (is_encrypted) fail(ErrorCode::unsupported, "it is an encrypted zip archive");
  return entry;
}

}  // namespace

std::vector<ZipEntry> read_zip_directory(const Source& archive) {
  const auto [count, offset] = find_zip_directory(archive);
  if (count > 2 * limits::tensors) fail(ErrorCode::damaged, "its zip directory claims {} entries", count);
  std::vector<ZipEntry> entries;
  std::uint64_t room = archive->size();
  for (Cursor cursor(archive, offset); entries.size() < count;) {
    const ZipEntry& entry = entries.emplace_back(read_zip_entry(cursor));
    if (entry.stored_size > room)
      fail(ErrorCode::damaged, "the entries of its zip archive claim more bytes than it has");
    room -= entry.stored_size;
  }
  return entries;
}

Source open_zip_entry(const Source& archive, const ZipEntry& entry) {
  constexpr std::uint64_t best_compression = 1032;
  Cursor header(part_of(archive, entry.header_offset, zip::local_header_bytes));
  if (header.number<std::uint32_t>() != zip::local_header)
    fail(ErrorCode::damaged, "the zip header of {} is broken", entry.name);
  header.skip(22);
  std::uint64_t start = entry.header_offset + zip::local_header_bytes + header.number<std::uint16_t>();
  start += header.number<std::uint16_t>();
  Source stored = part_of(archive, start, entry.stored_size);
  if (entry.method != 0 && entry.method != Z_DEFLATED)
    fail(ErrorCode::unsupported, "{} is compressed by zip method {}", entry.name, entry.method);
  if (entry.method == 0 ? entry.size != entry.stored_size : entry.size / best_compression > entry.stored_size)
    fail(ErrorCode::damaged, "the sizes of {} in the zip directory disagree", entry.name);
  return entry.method == 0 ? stored : std::make_shared<InflatedSource>(std::move(stored), entry.size);
}

std::uint32_t crc_of(ByteSource& content, const Tick& tick) {
  uLong crc = 0;
  Bytes buffer;
  for (std::uint64_t done = 0; done < content.size(); done += buffer.size()) {
    buffer.resize(std::min<std::uint64_t>(content.size() - done, 1 << 20));
    content.read(done, buffer);
    crc = crc32_z(crc, reinterpret_cast<const Bytef*>(buffer.data()), buffer.size());
    tick(buffer.size());
  }
  return static_cast<std::uint32_t>(crc);
}

}  // namespace ckpt::internal
