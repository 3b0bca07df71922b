#pragma once

#include <array>
#include <cstdint>
#include <span>
#include <string>
#include <string_view>

#include "ckpt/value.hpp"

namespace ckpt::internal {

using ByteSpan = std::span<const std::byte>;

inline ByteSpan bytes_of(std::string_view text) { return std::as_bytes(std::span(text)); }

std::uint64_t checksum_of(ByteSpan bytes);  // XXH3, 64 bits
Hash128 hash_of(ByteSpan bytes);            // XXH3, 128 bits

// Computes hash_of() for bytes that come in parts.
class Hasher {
 public:
  Hasher();
  void add(ByteSpan bytes);
  Hash128 hash() const;

 private:
  alignas(64) std::array<std::byte, 576> state_;  // An XXH3_state_t, whose header is kept out of this one.
};

// Hashes the hashes of several parts, which lets the parts be hashed in parallel.
inline Hash128 combine(std::span<const Hash128> parts) { return hash_of(std::as_bytes(parts)); }

std::string to_hex(std::uint64_t number);
inline std::string to_hex(const Hash128& hash) { return to_hex(hash[1]) + to_hex(hash[0]); }

}  // namespace ckpt::internal
