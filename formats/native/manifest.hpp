#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "ckpt/metadata.hpp"
#include "formats/native/window.hpp"

// The JSON files in a checkpoint's folder.
namespace ckpt::internal {

inline constexpr std::string_view manifest_name = "manifest.json";
inline constexpr std::string_view origin_name = "origin.json";
inline constexpr std::string_view metrics_name = "metrics.json";
inline constexpr std::string_view index_name = "rank-00000.index";
std::string data_name(int rank);

// Whether a checkpoint with this metadata is good, provided that its files are whole.
inline bool is_finite_and_trusted(const Metadata& metadata) {
  return metadata.finite && metadata.suspect.empty();
}

// Whether the checkpoint holds all that a run needs to go on exactly.
bool is_resume_point(const Metadata& metadata);

// Identifies a checkpoint, even if its folder has been renamed or copied.
struct Identity {
  std::string id;             // the name that its folder was given
  std::string store;          // the store's random id, the same in all of its checkpoints
  std::int64_t sequence = 0;  // rises with every attempt to save in that store
  std::string writer{};       // random for each start of a trainer; tells a store from its copies

  bool operator==(const Identity&) const = default;
};

struct FileEntry {
  std::string name;
  std::uint64_t size = 0;
  std::optional<std::uint64_t> checksum{};  // absent for data files: the index has a checksum per chunk
};

struct Manifest {
  Identity identity;
  std::string parent{};                       // the id of the checkpoint that the run continued from
  std::vector<std::string> earlier_stores{};  // the stores whose checkpoints were copied in to start this one
  Metadata metadata{};
  std::uint64_t tensor_bytes = 0;  // before compression
  std::string index{};
  std::vector<FileEntry> files{};
  bool lacks_values = false;  // some of the state could not be stored
  Windows windows{};          // the data that the run leaves out, before this checkpoint or after it

  const FileEntry* file(std::string_view name) const;
};

// Records which store and host created a folder. It is written before any data and deleted after it, so even
// an incomplete folder can be traced to its owner.
struct Origin {
  Identity identity;
  std::string host;
  std::string boot;  // changes when the host restarts
  std::string parent;
  std::optional<Kind> kind{};  // absent in folders that release 0.1.0 made
};

std::string encode_manifest(const Manifest& manifest);
Manifest parse_manifest(std::string_view text);

std::string encode_origin(const Origin& origin);
Origin parse_origin(std::string_view text);

std::string encode_metrics(const Metrics& metrics);
Metrics parse_metrics(std::string_view text);

}  // namespace ckpt::internal
