#pragma once

#include <cstring>
#include <functional>
#include <memory>
#include <string>

#include "formats/native/hash.hpp"

// Other tools' files may be too large for memory, so their parsers and writers use these interfaces.
namespace ckpt::internal {

// A sequence of bytes that can be read at any offset. Only one thread at a time may use it.
class ByteSource {
 public:
  virtual ~ByteSource() = default;
  virtual std::uint64_t size() const = 0;

  // These throw ErrorCode::damaged rather than read past the end.
  void read(std::uint64_t offset, std::span<std::byte> buffer);
  std::string text(std::uint64_t offset, std::uint64_t size);
  void require(std::uint64_t offset, std::uint64_t size) const;

  template <typename Number>
  Number number(std::uint64_t offset) {
    Number number{};
    read(offset, std::as_writable_bytes(std::span(&number, 1)));
    return number;
  }

 private:
  virtual void read_within(std::uint64_t offset, std::span<std::byte> buffer) = 0;
};

using Source = std::shared_ptr<ByteSource>;
using Sink = std::function<void(ByteSpan)>;

// A progress callback, which receives the number of bytes processed since its last call. It may throw to
// cancel the work.
using Tick = std::function<void(std::uint64_t bytes)>;

Source source_of(std::string bytes);
Source part_of(Source whole, std::uint64_t offset, std::uint64_t size);

// Reads a source from front to back, through a small buffer.
class Cursor {
 public:
  explicit Cursor(Source source, std::uint64_t position = 0)
      : source_(std::move(source)), position_(position) {}

  std::uint64_t position() const { return position_; }
  std::uint64_t remaining() const { return source_->size() - position_; }
  void skip(std::uint64_t size);

  // Returns the next `size` bytes. The view is valid until the next read.
  std::string_view take(std::uint64_t size);

  template <typename Number>
  Number number() {
    Number number{};
    const std::string_view bytes = take(sizeof(Number));
    std::memcpy(&number, bytes.data(), bytes.size());
    return number;
  }

 private:
  Source source_;
  std::uint64_t position_;
  std::uint64_t buffered_from_ = 0;
  std::string buffer_;
};

inline Bytes to_bytes(std::string_view text) { return {bytes_of(text).begin(), bytes_of(text).end()}; }
inline std::string_view as_text(ByteSpan bytes) {
  return {reinterpret_cast<const char*>(bytes.data()), bytes.size()};
}

template <typename Number>
void append_number(std::string& bytes, Number number) {
  bytes.append(reinterpret_cast<const char*>(&number), sizeof(Number));
}

}  // namespace ckpt::internal
