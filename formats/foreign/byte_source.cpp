#include "formats/foreign/byte_source.hpp"

#include <algorithm>

#include "formats/fail.hpp"

namespace ckpt::internal {
namespace {

class MemorySource final : public ByteSource {
 public:
  explicit MemorySource(std::string bytes) : bytes_(std::move(bytes)) {}
  std::uint64_t size() const override { return bytes_.size(); }

 private:
  void read_within(std::uint64_t offset, std::span<std::byte> buffer) override {
    std::memcpy(buffer.data(), bytes_.data() + offset, buffer.size());
  }

  std::string bytes_;
};

class PartSource final : public ByteSource {
 public:
  PartSource(Source whole, std::uint64_t offset, std::uint64_t size)
      : whole_(std::move(whole)), offset_(offset), size_(size) {}
  std::uint64_t size() const override { return size_; }

 private:
  void read_within(std::uint64_t offset, std::span<std::byte> buffer) override {
    whole_->read(offset_ + offset, buffer);
  }

  Source whole_;
  std::uint64_t offset_;
  std::uint64_t size_;
};

}  // namespace

void ByteSource::require(std::uint64_t offset, std::uint64_t size) const {
  if (offset <= this->size() && size <= this->size() - offset) return;
  fail(ErrorCode::damaged, "it is truncated: there are {} bytes, and {} should follow byte {}", this->size(),
       size, offset);
}

void ByteSource::read(std::uint64_t offset, std::span<std::byte> buffer) {
  require(offset, buffer.size());
  if (!buffer.empty()) read_within(offset, buffer);
}

std::string ByteSource::text(std::uint64_t offset, std::uint64_t size) {
  require(offset, size);
  std::string text(size, '\0');
  read(offset, std::as_writable_bytes(std::span(text)));
  return text;
}

Source source_of(std::string bytes) { return std::make_shared<MemorySource>(std::move(bytes)); }

Source part_of(Source whole, std::uint64_t offset, std::uint64_t size) {
  whole->require(offset, size);
  return std::make_shared<PartSource>(std::move(whole), offset, size);
}

void Cursor::skip(std::uint64_t size) {
  source_->require(position_, size);
  position_ += size;
}

std::string_view Cursor::take(std::uint64_t size) {
  constexpr std::uint64_t read_ahead = 16 << 10;
  source_->require(position_, size);
  if (position_ + size > buffered_from_ + buffer_.size()) {
    // The unread bytes stay in the buffer, so that a compressed source never has to seek backwards.
    buffer_.erase(0, std::min<std::uint64_t>(position_ - buffered_from_, buffer_.size()));
    buffered_from_ = position_;
    const std::uint64_t wanted = std::max(size, std::min(read_ahead, remaining()));
    buffer_ += source_->text(position_ + buffer_.size(), wanted - buffer_.size());
  }
  position_ += size;
  return std::string_view(buffer_).substr(position_ - size - buffered_from_, size);
}

}  // namespace ckpt::internal
