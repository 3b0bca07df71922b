#include "formats/simd.hpp"

#include <algorithm>
#include <atomic>
#include <cstring>

#include "formats/fail.hpp"

#ifdef __x86_64__
#include <immintrin.h>
#endif

namespace ckpt::internal {
namespace {

Instructions supported_instructions() {
#ifdef __x86_64__
  __builtin_cpu_init();
  if (__builtin_cpu_supports("avx512vbmi2") && __builtin_cpu_supports("avx512bw"))
    return Instructions::avx512;
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("bmi2")) return Instructions::avx2;
#endif
  return Instructions::portable;
}

#ifdef __x86_64__
CKPT_AVX2 void stream_16(std::byte* to, const std::byte* from) {
  _mm_stream_si128(reinterpret_cast<__m128i*>(to), _mm_loadu_si128(reinterpret_cast<const __m128i*>(from)));
}

// An ordinary store within a cache line undoes the gain for that line, so the ends are streamed too where
// they are aligned well enough.
CKPT_AVX2 void stream_with_avx2(std::byte* to, const std::byte* from, std::size_t size) {
  const auto address = reinterpret_cast<std::uintptr_t>(to);
  std::size_t done = std::min(size, (0 - address) % 16);
  std::memcpy(to, from, done);
  if ((address + done) % 32 != 0 && done + 16 <= size) {
    stream_16(to + done, from + done);
    done += 16;
  }
  for (; done + 32 <= size; done += 32) {
    _mm256_stream_si256(reinterpret_cast<__m256i*>(to + done),
                        _mm256_loadu_si256(reinterpret_cast<const __m256i*>(from + done)));
  }
  if (done + 16 <= size) {
    stream_16(to + done, from + done);
    done += 16;
  }
  std::memcpy(to + done, from + done, size - done);
}
#endif

}  // namespace

// Code that runs before this is initialized sees zero, and so uses the portable loops.
std::atomic<Instructions> instructions_in_use = supported_instructions();

void limit_instructions(Instructions best) { instructions_in_use = std::min(best, supported_instructions()); }

Instructions instructions_named(std::string_view name) {
  const auto* found = std::ranges::find(instruction_names, name);
  if (found == instruction_names.end())
    fail(ErrorCode::invalid_argument, "'{}' names no set of instructions", name);
  return static_cast<Instructions>(found - instruction_names.begin());
}

void copy_past_cache(std::byte* to, const std::byte* from, std::size_t size) {
#ifdef __x86_64__
  if (usable_instructions() >= Instructions::avx2) return stream_with_avx2(to, from, size);
#endif
  std::memcpy(to, from, size);
}

void finish_copies_past_cache() {
#ifdef __x86_64__
  _mm_sfence();
#endif
}

}  // namespace ckpt::internal
