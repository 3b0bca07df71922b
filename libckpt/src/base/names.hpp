#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>

// The names of the files and folders in a store.
namespace ckpt::internal {

inline constexpr std::string_view policy_name = "ckpt.toml";
inline constexpr std::string_view state_name = "state.json";
inline constexpr std::string_view writer_name = "writer.json";
inline constexpr std::string_view sizes_name = "batch_size.json";
inline constexpr std::string_view events_name = "events.jsonl";
inline constexpr std::string_view writer_lock_name = ".writer.lock";
inline constexpr std::string_view store_lock_name = ".store.lock";
inline constexpr std::string_view mirror_record_name = "mirror.json";
inline constexpr std::string_view upload_lock_name = ".upload.lock";
inline constexpr std::string_view parts_folder_name = ".parts";
inline constexpr std::string_view downloads_folder_name = ".downloads";
inline constexpr std::string_view trainer_folder_name = ".trainer";

// An operator makes this file in a run that has ended, so that it no longer needs attention.
inline constexpr std::string_view acknowledged_name = "acknowledged";

// Only a mirror has this folder. It holds the claims of its owners, and the changes that were made on it.
inline constexpr std::string_view records_folder_name = ".mirror";

// `ckpt run` sets this environment variable for its command. It holds the number of the start, from 1.
inline constexpr const char* attempt_variable = "CKPT_ATTEMPT";
// With --stall-timeout it also sets this one, to the milliseconds between the heartbeats of each rank.
inline constexpr const char* heartbeat_variable = "CKPT_HEARTBEAT_MS";

// Returns step-00000100 for the first attempt to save at step 100, step-00000100-2 for the second, and so on.
// A mirrored run adds the `suffix` of its start, as in step-00000100-3fa9c2d1 and step-00000100-3fa9c2d1-2.
inline constexpr std::size_t suffix_digits = 8;
std::string folder_name(std::int64_t step, int attempt, std::string_view suffix = {});
std::optional<std::int64_t> step_in_name(std::string_view name);

// Returns a new name for the file in which a rank backs up its state while it tunes the batch size. If the
// file is left behind, the next writer deletes it.
std::string tuning_backup_name();

// Returns whether a file of this name marks its directory as a store.
bool is_store_file(std::string_view name);

// Returns whether this is a temporary file that a process leaves at the top of a store if it dies while it
// replaces a file or tunes.
bool is_stale_temporary(std::string_view name);

// Returns whether libckpt writes a file of this name into a checkpoint's folder. No other file there is ever
// deleted.
bool is_checkpoint_file(std::string_view name);

}  // namespace ckpt::internal
