#pragma once

#include <string>

#include "ckpt/store.hpp"

namespace ckpt::cli {

// "2026-01-31 23:59:59"
std::string short_time(Timestamp timestamp);

// "-" where the checkpoint does not tell that field.
std::string count_text(const CheckpointInfo& info, std::string_view field, std::int64_t count);

// Such as "ok, pinned" or "damaged, rolled back".
std::string standing(const CheckpointInfo& info);

}  // namespace ckpt::cli
