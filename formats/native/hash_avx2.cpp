// xxHash chooses its instructions at compile time, so this file is compiled for AVX2. It must include no
// other header with inline functions: the linker might keep their AVX2 copies for the whole program.
#define XXH_INLINE_ALL
#include <xxhash.h>

namespace ckpt::internal {

uint64_t xxh3_64_avx2(const void* bytes, size_t size) { return XXH3_64bits(bytes, size); }

void xxh3_128_avx2(const void* bytes, size_t size, uint64_t* halves) {
  const XXH128_hash_t hash = XXH3_128bits(bytes, size);
  halves[0] = hash.low64;
  halves[1] = hash.high64;
}

void xxh3_update_avx2(void* state, const void* bytes, size_t size) {
  XXH3_128bits_update(static_cast<XXH3_state_t*>(state), bytes, size);
}

}  // namespace ckpt::internal
