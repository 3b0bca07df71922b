#pragma once

#include <array>
#include <cstdint>
#include <memory>
#include <span>

#include "ckpt/dtype.hpp"
#include "formats/native/planes.hpp"
#include "formats/native/sliced_code.hpp"

struct ZSTD_CCtx_s;
struct ZSTD_DCtx_s;

namespace ckpt::internal {

// The chunk size is part of the format, because content hashes are computed per chunk. It is small enough for
// a chunk and its planes to stay in a core's cache.
inline constexpr std::size_t chunk_bytes = std::size_t{1} << 20;

// Makes a scratch buffer at least `size` bytes long. It never shrinks the buffer.
inline void grow(Bytes& buffer, std::size_t size) {
  if (buffer.size() < size) buffer.resize(size);
}

enum class Encoding : std::uint8_t { raw = 0, planes = 1 };

struct EncodedChunk {
  Encoding encoding;
  std::size_t size;  // never more than the raw size
};

// Compresses chunks of tensor data. It owns scratch memory, so each thread needs its own.
class ChunkEncoder {
 public:
  ChunkEncoder();

  // Encodes `raw` into `out`, which must have room for raw.size() + spare_bytes.
  static constexpr std::size_t spare_bytes = 64;
  EncodedChunk encode(DType dtype, ByteSpan raw, std::byte* out);

 private:
  ByteSpan compress(ByteSpan plane);

  std::unique_ptr<ZSTD_CCtx_s, std::size_t (*)(ZSTD_CCtx_s*)> zstd_;
  Bytes compressed_;
  std::unique_ptr<sliced::Scratch> lists_ = std::make_unique_for_overwrite<sliced::Scratch>();
};

// Reverses ChunkEncoder. It owns scratch memory, so each thread needs its own.
class ChunkDecoder {
 public:
  ChunkDecoder();

  // Decodes exactly `size` bytes, or throws ErrorCode::damaged. They go into `raw` and into `hasher`, either
  // of which may be null. Each block of them is decoded, joined and hashed while it is in the cache.
  void decode(Encoding encoding, ByteSpan stored, std::size_t size, std::byte* raw, Hasher* hasher = nullptr);

 private:
  struct Plane {
    const std::byte* bytes = nullptr;  // Null if it is sliced, and so is decoded a block at a time.
    sliced::Decoder decoder;
  };

  PlaneLayout open_planes(ByteSpan stored, std::size_t size);

  std::unique_ptr<ZSTD_DCtx_s, std::size_t (*)(ZSTD_DCtx_s*)> zstd_;
  std::array<Plane, 8> planes_;
  Bytes unpacked_;  // The planes that zstd has decoded.
  Bytes blocks_;    // One block of each sliced plane.
  std::unique_ptr<sliced::Scratch> lists_ = std::make_unique_for_overwrite<sliced::Scratch>();
};

}  // namespace ckpt::internal
