#pragma once

#include <string>

#include "ckpt/store.hpp"

namespace ckpt::cli {

// "2026-01-31 23:59:59"
std::string short_time(Timestamp timestamp);

// Such as "ok, pinned" or "damaged, rolled back".
std::string standing(const CheckpointInfo& info);

}  // namespace ckpt::cli
