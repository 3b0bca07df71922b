#pragma once

#include <array>
#include <atomic>
#include <cstddef>
#include <cstdint>
#include <string_view>

namespace ckpt::internal {

// The sets of instructions that the inner loops are written for. Each includes those before it, and all give
// the same bytes. `avx512` needs VBMI2.
enum class Instructions : std::uint8_t { portable, avx2, avx512 };

extern std::atomic<Instructions> instructions_in_use;

// Returns the best set that this processor has, within the limit below.
inline Instructions usable_instructions() { return instructions_in_use.load(std::memory_order_relaxed); }

// Lets the tests and the benchmark run as on an older processor.
void limit_instructions(Instructions best);

inline constexpr std::array<std::string_view, 3> instruction_names{"portable", "avx2", "avx512"};
Instructions instructions_named(std::string_view name);  // Throws ErrorCode::invalid_argument for any other.

#ifdef __x86_64__
#define CKPT_AVX2 __attribute__((target("avx2,bmi,bmi2,popcnt")))
#define CKPT_AVX512 __attribute__((target("avx512f,avx512bw,avx512vbmi2,popcnt")))

template <typename Work>
CKPT_AVX2 __attribute__((flatten)) auto with_avx2(const Work& work) {
  return work();
}
#endif

// Runs `work`, with AVX2 if that is usable. `work` and all that it calls are compiled a second time for that.
template <typename Work>
auto vectorized(const Work& work) {
#ifdef __x86_64__
  if (usable_instructions() >= Instructions::avx2) return with_avx2(work);
#endif
  return work();
}

// Copies like memcpy(), but with non-temporal stores, which bypass the cache. An ordinary store first reads
// the line that it overwrites, so this moves a third less through the memory bus. The writing thread must
// call finish_copies_past_cache() before another thread or a device may read the bytes.
void copy_past_cache(std::byte* to, const std::byte* from, std::size_t size);
void finish_copies_past_cache();

}  // namespace ckpt::internal
