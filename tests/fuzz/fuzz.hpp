#pragma once

#include <cstdlib>
#include <string_view>

#include "ckpt/error.hpp"

inline void require(bool holds) {
  if (!holds) std::abort();
}

template <typename Action>
void may_refuse(Action action) {
  try {
    action();
  } catch (const ckpt::Error&) {
    // Ignored: any other exception is a finding.
  }
}

// foreign_fuzzer.cpp
void fuzz_file(std::string_view input);
void fuzz_pickle(std::string_view input);
void fuzz_dcp(std::string_view input);
void fuzz_json(std::string_view input);
void fuzz_names(std::string_view input);
