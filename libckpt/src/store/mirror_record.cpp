#include "store/mirror_record.hpp"

#include <algorithm>
#include <array>
#include <string_view>

#include "base/names.hpp"
#include "formats/fail.hpp"
#include "formats/native/identity_json.hpp"
#include "formats/native/limits.hpp"
#include "formats/native/sealed_json.hpp"
#include "formats/text/escape.hpp"

namespace ckpt::internal {
namespace {

constexpr std::string_view mirror_record_format = "libckpt mirror";
constexpr std::array<std::string_view, 3> place_names{"mirror", "pruned", "parts"};

// Unlike its path, a directory's inode is the same after a move and on every host that mounts it.
std::uint64_t inode_of(const Context& context) {
  return context.fs->status(context.directory).value_or(FileStatus{}).inode;
}

// An address may be a path, which need not be UTF-8 as JSON's text must.
Json address_to_json(const std::string& address) {
  return is_utf8(address) ? Json(address) : Json(std::vector<std::uint8_t>(address.begin(), address.end()));
}

std::string address_from_json(const Json& json) {
  if (json.is_string()) return json;
  const auto bytes = json.get<std::vector<std::uint8_t>>();
  return {bytes.begin(), bytes.end()};
}

std::string encode_record(const MirrorRecord& record, std::uint64_t inode) {
  Json checkpoints = Json::array();
  for (const auto& [id, it] : record.checkpoints) {
    checkpoints.push_back({{"id", id},
                           {"sequence", it.sequence},
                           {"step", it.step},
                           {"can_resume", it.can_resume},
                           {"place", place_names.at(static_cast<std::size_t>(it.place))}});
  }
  return seal(mirror_record_format, {{"address", address_to_json(record.address)},
                                     {"inode", inode},
                                     {"sends", record.sends},
                                     {"sending", record.sending},
                                     {"claim", record.claim},
                                     {"checkpoints", std::move(checkpoints)},
                                     {"owner", record.owner},
                                     {"state", record.state ? encode_state(*record.state) : ""},
                                     {"policy", record.policy}});
}

MirrorRecord parse_record(std::string_view text, std::uint64_t inode) {
  MirrorRecord record;
  unseal(text, mirror_record_format, [&](const Json& json) {
    record = {.address = address_from_json(json.at("address")),
              .is_copy = json.at("inode") != inode,
              .sends = json.at("sends"),
              .sending = json.at("sending"),
              .claim = json.at("claim"),
              .owner = json.at("owner"),
              .policy = json.at("policy").get<Settings>()};
    if (const std::string state = json.at("state"); !state.empty()) record.state = parse_state(state);
    for (const Json& it : array_from_json(json.at("checkpoints"))) {
      const auto place =
          std::ranges::find(place_names, it.at("place").get<std::string>()) - place_names.begin();
      if (place == std::ssize(place_names)) fail(ErrorCode::damaged, "it has an unknown place");
      record.checkpoints[it.at("id")] = {it.at("id"), sequence_from_json(it.at("sequence")),
                                         count_from_json(it.at("step")), it.at("can_resume"),
                                         static_cast<MirroredCheckpoint::Place>(place)};
    }
  });
  return record;
}

}  // namespace

MirroredCheckpoint describe_for_record(const std::string& folder, const Manifest& manifest,
                                       MirroredCheckpoint::Place place) {
  const Metadata& metadata = manifest.metadata;
  return {folder, manifest.identity.sequence, metadata.at.step,
          is_finite_and_trusted(metadata) && is_resume_point(metadata), place};
}

const MirroredCheckpoint* MirrorRecord::find(const Identity& identity, const std::string& folder) const {
  const auto found = checkpoints.find(folder);
  return found != checkpoints.end() && found->second.sequence == identity.sequence ? &found->second : nullptr;
}

std::optional<MirrorRecord> read_mirror_record(const Context& context) {
  try {
    const auto text = read_file(*context.fs, context.directory / mirror_record_name, limits::json_bytes);
    return text ? std::optional(parse_record(*text, inode_of(context))) : std::nullopt;
  } catch (const Error&) {
    return MirrorRecord{.sends = true};
  }
}

void update_mirror_record(const Context& context, const std::function<void(MirrorRecord&)>& change) {
  const std::optional<MirrorRecord> before = read_mirror_record(context);
  MirrorRecord record = before.value_or(MirrorRecord{});
  record.is_copy = false;
  change(record);
  if (record == before) return;
  replace_file(*context.fs, context.directory / mirror_record_name, encode_record(record, inode_of(context)));
}

}  // namespace ckpt::internal
