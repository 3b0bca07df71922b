#pragma once

#include <memory>
#include <string_view>
#include <vector>

#include "formats/foreign/foreign_file.hpp"
#include "fs/files.hpp"
#include "store/contents.hpp"

// Opens other tools' checkpoints, which may consist of several files. Errors name the file.
namespace ckpt::internal {

inline constexpr std::string_view trainer_state_name = "trainer_state.json";

// Opens one file. If it is the index of a sharded model, this opens the shards.
ForeignFile open_foreign_file(FileSystem& fs, const Path& path);

// A model folder is what save_pretrained or Hugging Face's Trainer writes. For a Trainer's folder, the config
// of the result names its best checkpoint in `best`, and has the run's `max_steps` and this step's `metrics`.
bool is_model_folder(FileSystem& fs, const Path& folder);
ForeignFile open_model_folder(FileSystem& fs, const Path& folder);

// `files` holds the model file, and then the state file of each rank.
ForeignFile open_llmc_files(FileSystem& fs, const std::vector<Path>& files);

// If the file's root is not a dict, it becomes the state's entry "value".
std::shared_ptr<Contents> contents_of(ForeignFile file, CheckpointInfo info);

}  // namespace ckpt::internal
