#include "formats/native/hash.hpp"

#include <fmt/format.h>

#define XXH_INLINE_ALL
#include <xxhash.h>

#include <new>

#include "formats/simd.hpp"

namespace ckpt::internal {

#ifdef CKPT_HAS_AVX2_HASH
std::uint64_t xxh3_64_avx2(const void* bytes, std::size_t size);
void xxh3_128_avx2(const void* bytes, std::size_t size, std::uint64_t* halves);
void xxh3_update_avx2(void* state, const void* bytes, std::size_t size);
#endif

std::uint64_t checksum_of(ByteSpan bytes) {
#ifdef CKPT_HAS_AVX2_HASH
  if (usable_instructions() >= Instructions::avx2) return xxh3_64_avx2(bytes.data(), bytes.size());
#endif
  return XXH3_64bits(bytes.data(), bytes.size());
}

Hash128 hash_of(ByteSpan bytes) {
#ifdef CKPT_HAS_AVX2_HASH
  if (Hash128 halves{}; usable_instructions() >= Instructions::avx2) {
    xxh3_128_avx2(bytes.data(), bytes.size(), halves.data());
    return halves;
  }
#endif
  const XXH128_hash_t hash = XXH3_128bits(bytes.data(), bytes.size());
  return {hash.low64, hash.high64};
}

Hasher::Hasher() {
  static_assert(sizeof(XXH3_state_t) <= sizeof state_ && alignof(XXH3_state_t) <= alignof(Hasher));
  XXH3_128bits_reset(new (state_.data()) XXH3_state_t);
}

void Hasher::add(ByteSpan bytes) {
#ifdef CKPT_HAS_AVX2_HASH
  if (usable_instructions() >= Instructions::avx2)
    return xxh3_update_avx2(state_.data(), bytes.data(), bytes.size());
#endif
  XXH3_128bits_update(reinterpret_cast<XXH3_state_t*>(state_.data()), bytes.data(), bytes.size());
}

Hash128 Hasher::hash() const {
  const XXH128_hash_t hash = XXH3_128bits_digest(reinterpret_cast<const XXH3_state_t*>(state_.data()));
  return {hash.low64, hash.high64};
}

std::string to_hex(std::uint64_t number) { return fmt::format("{:016x}", number); }

}  // namespace ckpt::internal
