#pragma once

namespace ckpt::internal {

#ifdef __x86_64__
template <typename Work>
__attribute__((target("avx2,popcnt"), flatten)) auto with_avx2(const Work& work) {
  return work();
}
#endif

// Runs `work`, with AVX2 if the processor has it. `work` and all that it calls are compiled a second time for
// that.
template <typename Work>
auto vectorized(const Work& work) {
#ifdef __x86_64__
  if (__builtin_cpu_supports("avx2")) return with_avx2(work);
#endif
  return work();
}

}  // namespace ckpt::internal
