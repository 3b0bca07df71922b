#pragma once

#include <memory>
#include <string_view>
#include <vector>

#include "formats/fail.hpp"
#include "formats/foreign/foreign_file.hpp"
#include "fs/file_pool.hpp"
#include "store/contents.hpp"

// Opens the files of other tools' checkpoints.
namespace ckpt::internal {

inline constexpr std::uint64_t foreign_json_bytes = 100'000'000;

// Runs `action`, and names the file in its errors. A missing file or a value of the wrong type counts as
// damage, because the file should have a known form.
template <typename Action>
auto within_file(const Path& name, Action action) {
  try {
    return action();
  } catch (const SystemError& error) {
    if (error.code() != ErrorCode::not_found) throw;
    fail(ErrorCode::damaged, "{} is missing", name.native());
  } catch (const Error& error) {
    fail(error.code() == ErrorCode::mismatch ? ErrorCode::damaged : error.code(), "{}: {}", name.native(),
         error.what());
  }
}

// Opens one file. If it is the index of a sharded model, this opens the shards.
ForeignFile open_foreign_file(const FilePool& files, const Path& path);

// Calls `open`, and names the file in its errors and in those of its later checks.
using OpenForeign = ForeignFile (*)(const FilePool&, const Path&);
ForeignFile open_named(const FilePool& files, const Path& path, OpenForeign open);

// `files` holds the model file, and then the state file of each rank.
ForeignFile open_llmc_files(const FilePool& pool, const std::vector<Path>& files);

// Returns the state of a file with this root. A root that is not a dict becomes the entry "value".
Map state_in(const Value& root);

std::shared_ptr<Contents> contents_of(ForeignFile file, CheckpointInfo info);

}  // namespace ckpt::internal
