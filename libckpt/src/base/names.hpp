#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>

// What things in a store are called.
namespace ckpt::internal {

inline constexpr std::string_view policy_name = "ckpt.toml";
inline constexpr std::string_view state_name = "state.json";
inline constexpr std::string_view writer_name = "writer.json";
inline constexpr std::string_view sizes_name = "batch_size.json";
inline constexpr std::string_view events_name = "events.jsonl";
inline constexpr std::string_view writer_lock_name = ".writer.lock";
inline constexpr std::string_view store_lock_name = ".store.lock";

// Set by `ckpt run` for its command.
inline constexpr const char* attempt_variable = "CKPT_ATTEMPT";

// step-00000100, then step-00000100-2 for another save at that step.
std::string folder_name(std::int64_t step, int attempt);
std::optional<std::int64_t> step_in_name(std::string_view name);

// For the state that a rank sets aside while it tunes. The next writer clears it, if need be.
std::string tuning_backup_name();

// Marks a directory as a store.
bool is_store_file(std::string_view name);

// What a process leaves at the top of a store if it dies while replacing a file there.
bool is_stale_temporary(std::string_view name);

// Within a checkpoint's folder: a file that we write. Nothing else there is ever deleted.
bool is_checkpoint_file(std::string_view name);

}  // namespace ckpt::internal
