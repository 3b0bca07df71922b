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
  std::size_t done = 0;
#ifdef __x86_64__
  constexpr std::size_t step = sizeof(__m128i);
  done = std::min(size, (0 - reinterpret_cast<std::uintptr_t>(to)) % step);
  std::memcpy(to, from, done);
#pragma GCC unroll 4
  for (; done + step <= size; done += step) {
    _mm_stream_si128(reinterpret_cast<__m128i*>(to + done),
                     _mm_loadu_si128(reinterpret_cast<const __m128i*>(from + done)));
  }
#endif
  std::memcpy(to + done, from + done, size - done);
}

void finish_copies_past_cache() {
#ifdef __x86_64__
  _mm_sfence();
#endif
}

}  // namespace ckpt::internal
