#pragma once

#include <cstdint>
#include <memory>
#include <span>

#include "ckpt/dtype.hpp"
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
  SlicedCoder sliced_;
};

// Reverses ChunkEncoder. It owns scratch memory, so each thread needs its own.
class ChunkDecoder {
 public:
  ChunkDecoder();

  // Fills `raw` exactly, or throws ErrorCode::damaged.
  void decode(Encoding encoding, ByteSpan stored, std::span<std::byte> raw);

 private:
  std::unique_ptr<ZSTD_DCtx_s, std::size_t (*)(ZSTD_DCtx_s*)> zstd_;
  Bytes planes_;
  SlicedCoder sliced_;
};

}  // namespace ckpt::internal
