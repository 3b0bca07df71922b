#include "formats/native/manifest.hpp"

#include <algorithm>
#include <charconv>
#include <set>

#include "formats/fail.hpp"
#include "formats/native/hash.hpp"
#include "formats/native/identity_json.hpp"
#include "formats/native/wire.hpp"
#include "formats/text/time.hpp"

namespace ckpt {

std::string_view name_of(Kind kind) {
  if (kind == Kind::minor) return "minor";
  return kind == Kind::major ? "major" : "emergency";
}

namespace internal {
namespace {

constexpr std::string_view manifest_format = "libckpt checkpoint";
constexpr std::string_view origin_format = "libckpt origin";
constexpr std::string_view metrics_format = "libckpt metrics";

Kind kind_from_json(const Json& json) {
  for (const Kind kind : {Kind::minor, Kind::major, Kind::emergency}) {
    if (json.get_ref<const std::string&>() == name_of(kind)) return kind;
  }
  fail(ErrorCode::unsupported, "it is of the kind {}; use a newer libckpt", dump(json));
}

Metadata metadata_from_json(const Json& json) {
  const auto count = [&](const char* name) { return count_from_json(json.at(name)); };
  Metadata metadata{
      .at = {count("step"), count("epoch"), count("batch_index"), count("samples"), count("epoch_samples")},
      .metrics = metrics_from_json(json.at("metrics")),
      .timestamp = timestamp_from_json(json.at("timestamp")),
      .kind = kind_from_json(json.at("kind")),
      .reason = json.at("reason"),
      .micro_batch_size = count("micro_batch_size"),
      .full_micro_batch_size = count("full_micro_batch_size"),
      .finite = json.at("finite"),
      .alarm = json.at("alarm"),
      .suspect = json.at("suspect")};
  if (json.contains("world_size")) metadata.at.world_size = std::max<std::int64_t>(count("world_size"), 1);
  metadata.mid_step = json.value("mid_step", false);
  metadata.first_rank_only = json.value("first_rank_only", false) && !json.value("all_ranks", false);
  if (!json.at("loss").is_null()) metadata.loss = number_from_json(json.at("loss"));
  return metadata;
}

FileEntry file_from_json(const Json& json) {
  FileEntry file{json.at("name"), static_cast<std::uint64_t>(count_from_json(json.at("size")))};
  if (!is_plain_name(file.name)) fail(ErrorCode::damaged, "it names a file outside its folder");
  if (json.contains("checksum")) {
    const auto& hex = json.at("checksum").get_ref<const std::string&>();
    std::from_chars(hex.data(), hex.data() + hex.size(), file.checksum.emplace(), 16);
    if (to_hex(*file.checksum) != hex) fail(ErrorCode::damaged, "it has a malformed checksum");
  }
  return file;
}

void check_files(const Manifest& manifest) {
  std::set<std::string_view> names{manifest_name, metrics_name};
  for (const FileEntry& file : manifest.files) {
    if (!names.insert(file.name).second) fail(ErrorCode::damaged, "it lists {} twice", file.name);
  }
  const FileEntry* index = manifest.file(manifest.index);
  if (!index || !index->checksum) fail(ErrorCode::damaged, "it has no checksum for its index");
}

}  // namespace

Json identity_to_json(const Identity& identity) {
  return {{"id", identity.id},
          {"store", identity.store},
          {"sequence", identity.sequence},
          {"writer", identity.writer}};
}

Identity identity_from_json(const Json& json) {
  return {json.at("id"), json.at("store"), sequence_from_json(json.at("sequence")), json.at("writer")};
}

std::int64_t sequence_from_json(const Json& json) {
  const std::int64_t sequence = count_from_json(json);
  if (sequence > std::int64_t{1} << 53) fail(ErrorCode::damaged, "it has the sequence number {}", sequence);
  return sequence;
}

Json metadata_to_json(const Metadata& metadata) {
  return {{"step", metadata.at.step},
          {"epoch", metadata.at.epoch},
          {"batch_index", metadata.at.batch_index},
          {"samples", metadata.at.samples},
          {"epoch_samples", metadata.at.epoch_samples},
          {"world_size", metadata.at.world_size},
          {"loss", metadata.loss ? number_to_json(*metadata.loss) : Json()},
          {"metrics", metrics_to_json(metadata.metrics)},
          {"timestamp", format_timestamp(metadata.timestamp)},
          {"kind", name_of(metadata.kind)},
          {"reason", metadata.reason},
          {"micro_batch_size", metadata.micro_batch_size},
          {"full_micro_batch_size", metadata.full_micro_batch_size},
          {"finite", metadata.finite},
          {"alarm", metadata.alarm},
          {"suspect", metadata.suspect},
          {"first_rank_only", metadata.first_rank_only},
          {"mid_step", metadata.mid_step}};
}

bool is_resume_point(const Metadata& metadata) { return !metadata.first_rank_only && !metadata.mid_step; }

std::string data_name(int rank) { return fmt::format("rank-{:05}.data", rank); }

const FileEntry* Manifest::file(std::string_view name) const {
  const auto found = std::ranges::find(files, name, &FileEntry::name);
  return found == files.end() ? nullptr : &*found;
}

std::string encode_manifest(const Manifest& manifest) {
  Json json = identity_to_json(manifest.identity);
  json["parent"] = manifest.parent;
  json["earlier_stores"] = manifest.earlier_stores;
  json.update(metadata_to_json(manifest.metadata));
  // Release 0.1.0 knows only `first_rank_only`, which makes it keep and prefer the checkpoint before this
  // one.
  if (manifest.metadata.mid_step)
    json.update({{"first_rank_only", true}, {"all_ranks", !manifest.metadata.first_rank_only}});
  json["tensor_bytes"] = manifest.tensor_bytes;
  json["index"] = manifest.index;
  if (manifest.lacks_values) json["features"].push_back(missing_values_feature);
  if (!manifest.windows.empty()) json["features"].push_back(skipped_data_feature);
  put_windows(json, manifest.windows);
  Json& files = json["files"] = Json::array();
  for (const FileEntry& file : manifest.files) {
    files.push_back({{"name", file.name}, {"size", file.size}});
    if (file.checksum) files.back()["checksum"] = to_hex(*file.checksum);
  }
  return seal(manifest_format, json);
}

Manifest parse_manifest(std::string_view text) {
  Manifest manifest;
  unseal(text, manifest_format, [&](const Json& json) {
    manifest = {.identity = identity_from_json(json),
                .parent = json.at("parent"),
                .earlier_stores = json.at("earlier_stores"),
                .metadata = metadata_from_json(json),
                .tensor_bytes = static_cast<std::uint64_t>(count_from_json(json.at("tensor_bytes"))),
                .index = json.at("index")};
    manifest.lacks_values = has_feature(json, missing_values_feature);
    manifest.windows = windows_in(json);
    for (const Json& file : array_from_json(json.at("files"))) manifest.files.push_back(file_from_json(file));
  });
  check_files(manifest);
  return manifest;
}

std::string encode_origin(const Origin& origin) {
  Json json = identity_to_json(origin.identity);
  json["host"] = origin.host;
  json["boot"] = origin.boot;
  json["parent"] = origin.parent;
  if (origin.kind) json["kind"] = name_of(*origin.kind);
  return seal(origin_format, json);
}

Origin parse_origin(std::string_view text) {
  Origin origin;
  unseal(text, origin_format, [&](const Json& json) {
    origin = {identity_from_json(json), json.at("host"), json.at("boot"), json.at("parent")};
    if (json.contains("kind")) origin.kind = kind_from_json(json.at("kind"));
  });
  return origin;
}

std::string encode_metrics(const Metrics& metrics) {
  return seal(metrics_format, {{"metrics", metrics_to_json(metrics)}});
}

Metrics parse_metrics(std::string_view text) {
  Metrics metrics;
  unseal(text, metrics_format, [&](const Json& json) { metrics = metrics_from_json(json.at("metrics")); });
  return metrics;
}

}  // namespace internal
}  // namespace ckpt
