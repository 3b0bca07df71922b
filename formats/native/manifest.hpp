#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "ckpt/metadata.hpp"

// The JSON files in a checkpoint's folder.
namespace ckpt::internal {

inline constexpr std::string_view manifest_name = "manifest.json";
inline constexpr std::string_view origin_name = "origin.json";
inline constexpr std::string_view metrics_name = "metrics.json";
inline constexpr std::string_view index_name = "rank-00000.index";
std::string data_name(int rank);

// Says which checkpoint this is, whatever its folder is called.
struct Identity {
  std::string id;             // the name that its folder was given
  std::string store;          // random, and the same for all that one store writes
  std::int64_t sequence = 0;  // rises with every attempt in that store
  std::string writer{};       // random per trainer start; tells a store from its copies

  bool operator==(const Identity&) const = default;
};

struct FileEntry {
  std::string name;
  std::uint64_t size = 0;
  std::optional<std::uint64_t> checksum{};  // data files have theirs per chunk, in the index
};

struct Manifest {
  Identity identity;
  std::string parent{};                       // the id of the checkpoint that the run went on from
  std::vector<std::string> earlier_stores{};  // whose copied checkpoints this store started from
  Metadata metadata{};
  std::uint64_t tensor_bytes = 0;  // before compression
  std::string index{};
  std::vector<FileEntry> files{};

  const FileEntry* file(std::string_view name) const;
};

// The first file written and the last one deleted: it proves whose folder this is.
struct Origin {
  Identity identity;
  std::string host;
  std::string boot;  // changes when the host restarts
  std::string parent;
};

std::string encode_manifest(const Manifest& manifest);
Manifest parse_manifest(std::string_view text);

std::string encode_origin(const Origin& origin);
Origin parse_origin(std::string_view text);

std::string encode_metrics(const Metrics& metrics);
Metrics parse_metrics(std::string_view text);

}  // namespace ckpt::internal
