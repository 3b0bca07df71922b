#pragma once

#include <string_view>

#include "ckpt/metadata.hpp"
#include "fs/file_system.hpp"

// The rules for every save, whether it comes from a Manager, `ckpt.save`, Distributed Checkpoint or an
// import.
namespace ckpt::internal {

// Throws ErrorCode::invalid_argument if a count is negative.
void check_counts(const Progress& at);

// Throws ErrorCode::invalid_state if `at` lies before the run's latest checkpoint. `advice` ends the message.
void check_order(const Progress& at, std::int64_t latest_step, const Path& directory,
                 std::string_view advice);

// Decides the checkpoint's kind and whether its loss is finite. A timestamp that is set is kept.
Metadata classified(Metadata metadata, std::int64_t major_every, Timestamp now);

}  // namespace ckpt::internal
