#include "formats/native/hash.hpp"

#include <fmt/format.h>

#define XXH_INLINE_ALL
#include <xxhash.h>

namespace ckpt::internal {

#ifdef CKPT_HAS_AVX2_HASH
std::uint64_t xxh3_64_avx2(const void* bytes, std::size_t size);
void xxh3_128_avx2(const void* bytes, std::size_t size, std::uint64_t* halves);
#endif

std::uint64_t checksum_of(ByteSpan bytes) {
#ifdef CKPT_HAS_AVX2_HASH
  if (__builtin_cpu_supports("avx2")) return xxh3_64_avx2(bytes.data(), bytes.size());
#endif
  return XXH3_64bits(bytes.data(), bytes.size());
}

Hash128 hash_of(ByteSpan bytes) {
#ifdef CKPT_HAS_AVX2_HASH
  if (Hash128 halves{}; __builtin_cpu_supports("avx2")) {
    xxh3_128_avx2(bytes.data(), bytes.size(), halves.data());
    return halves;
  }
#endif
  const XXH128_hash_t hash = XXH3_128bits(bytes.data(), bytes.size());
  return {hash.low64, hash.high64};
}

std::string to_hex(std::uint64_t number) { return fmt::format("{:016x}", number); }

}  // namespace ckpt::internal
