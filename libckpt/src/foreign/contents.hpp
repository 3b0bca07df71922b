#pragma once

#include "formats/foreign/foreign_file.hpp"
#include "fs/files.hpp"
#include "store/contents.hpp"

// Opens other tools' checkpoints, which may be of several files. Errors name the file.
namespace ckpt::internal {

inline constexpr std::string_view trainer_state_name = "trainer_state.json";

// One file, or the index of a model's shards.
ForeignFile open_foreign_file(FileSystem& fs, const Path& path);

// What save_pretrained or Hugging Face's Trainer wrote. The config is what the latter knows of its best
// checkpoint and of this step's metrics: `best` and `metrics`.
bool is_model_folder(FileSystem& fs, const Path& folder);
ForeignFile open_model_folder(FileSystem& fs, const Path& folder);

// The model file, then the state file of each rank.
ForeignFile open_llmc_files(FileSystem& fs, const std::vector<Path>& files);

// A root that is no dict becomes the entry "value".
std::shared_ptr<Contents> contents_of(ForeignFile file, CheckpointInfo info);

}  // namespace ckpt::internal
