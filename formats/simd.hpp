#pragma once

// Compiles a function once more for AVX2 and picks a version when the program loads. The choice is made
// before a sanitizer's runtime is up, so sanitized builds go without.
#if defined(__x86_64__) && defined(__GLIBC__) && !defined(__clang__) && !defined(__SANITIZE_THREAD__) && \
    !defined(__SANITIZE_ADDRESS__)
#define CKPT_VECTORIZED __attribute__((target_clones("avx2", "default"), flatten))
#else
#define CKPT_VECTORIZED
#endif
