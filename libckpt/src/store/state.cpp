#include "store/state.hpp"

#include <algorithm>
#include <array>
#include <cmath>

#include "base/names.hpp"
#include "formats/fail.hpp"
#include "formats/native/identity_json.hpp"
#include "formats/native/limits.hpp"
#include "formats/native/sealed_json.hpp"
#include "formats/text/time.hpp"
#include "store/spikes.hpp"

namespace ckpt::internal {
namespace {

constexpr std::string_view state_format = "libckpt store";
constexpr std::string_view writer_format = "libckpt writer";
constexpr std::array<std::string_view, 3> phase_names{"running", "stopped", "finished"};

void read_moves(const Json& json, std::vector<Move>& moves) {
  for (const Json& it : array_from_json(json)) {
    const Move move{sequence_from_json(it.at("first")), sequence_from_json(it.at("parent")),
                    sequence_from_json(it.at("left")),  it.at("undo"),
                    timestamp_from_json(it.at("time")), windows_in(it)};
    if (move.parent >= move.first || (!moves.empty() && move.first < moves.back().first)) {
      fail(ErrorCode::damaged, "its rollbacks are out of order");
    }
    moves.push_back(move);
  }
}

SpikeRecord spike_from_json(const Json& json) {
  const auto number = [&](const char* name) { return number_from_json(json.at(name)); };
  Spike spike{count_from_json(json.at("step")), number("loss"), number("usual"), number("spread")};
  if (json.contains("diverged")) {
    spike.high = number("high");
    spike.limit = number("limit");
    spike.has_diverged = json.at("diverged");
  } else {
    // Release 0.1.0 did not say how a spike ended, so it counts as a divergence while the loss is far up.
    spike.high = spike.limit = spike.usual + std::max(1.5 * std::abs(spike.usual), 10 * spike.spread);
    spike.has_diverged = true;
  }
  SpikeRecord record{spike, timestamp_from_json(json.at("time")), sequence_from_json(json.at("held")),
                     json.at("left")};
  if (json.contains("window")) record.window = window_from_json(json.at("window"));
  record.is_rewind_due = json.value("rewind_due", false);
  return record;
}

Json spike_to_json(const SpikeRecord& record) {
  const Spike& spike = record.spike;
  Json json{{"step", spike.step},
            {"loss", number_to_json(spike.loss)},
            {"usual", number_to_json(spike.usual)},
            {"spread", number_to_json(spike.spread)},
            {"high", number_to_json(spike.high)},
            {"limit", number_to_json(spike.limit)},
            {"diverged", spike.has_diverged},
            {"time", format_timestamp(record.time)},
            {"held", record.held},
            {"left", record.rolled_back}};
  if (record.window) json["window"] = window_to_json(*record.window);
  if (record.is_rewind_due) json["rewind_due"] = true;
  return json;
}

}  // namespace

std::string encode_state(const StoreState& state) {
  Json json{{"store", state.store},     {"writers", Json::array()}, {"adopted", Json::array()},
            {"moves", Json::array()},   {"pins", state.pins},       {"damage", Json::array()},
            {"trainer_policy", nullptr}};
  for (const auto& [first, token] : state.writers)
    json["writers"].push_back({{"first", first}, {"writer", token}});
  for (const auto& [folder, identity] : state.adopted) {
    json["adopted"].emplace_back(identity_to_json(identity))["folder"] = folder;
  }
  for (const Move& move : state.moves) {
    json["moves"].push_back({{"first", move.first},
                             {"parent", move.parent},
                             {"left", move.previous_latest},
                             {"undo", move.undo},
                             {"time", format_timestamp(move.time)}});
    put_windows(json["moves"].back(), move.windows);
  }
  for (const auto& [sequence, problem] : state.damage) {
    json["damage"].push_back({{"sequence", sequence}, {"problem", problem}});
  }
  for (const SpikeRecord& record : state.spikes) json["spikes"].push_back(spike_to_json(record));
  if (rewinds_past_newest_spike(state.spikes)) json["features"].push_back(held_divergence_feature);
  if (std::ranges::any_of(state.moves, [](const Move& it) { return !it.windows.empty(); }))
    json["features"].push_back(skipped_data_feature);
  if (state.is_mirrored) json["features"].push_back(mirror_feature);
  if (!state.changes.empty()) json["changes"] = state.changes;
  if (state.pins_changed != Timestamp{}) json["pins_changed"] = format_timestamp(state.pins_changed);
  if (!state.scored.empty()) json["scored"] = state.scored;
  if (state.trainer_policy) json["trainer_policy"] = *state.trainer_policy;
  return seal(state_format, json);
}

StoreState parse_state(std::string_view text) {
  StoreState state;
  unseal(text, state_format, [&](const Json& json) {
    state.store = json.at("store");
    state.is_mirrored = has_feature(json, mirror_feature);
    if (json.contains("changes")) state.changes = json.at("changes").get<std::set<std::string>>();
    for (const Json& it : array_from_json(json.at("adopted")))
      state.adopted[it.at("folder")] = identity_from_json(it);
    for (const Json& it : array_from_json(json.at("writers")))
      state.writers[sequence_from_json(it.at("first"))] = it.at("writer");
    read_moves(json.at("moves"), state.moves);
    for (const Json& it : array_from_json(json.at("pins"))) state.pins.insert(sequence_from_json(it));
    for (const Json& it : array_from_json(json.at("damage"))) {
      state.damage[sequence_from_json(it.at("sequence"))] = it.at("problem");
    }
    if (json.contains("pins_changed")) state.pins_changed = timestamp_from_json(json.at("pins_changed"));
    if (json.contains("scored")) {
      for (const Json& it : array_from_json(json.at("scored"))) state.scored.insert(sequence_from_json(it));
    }
    if (json.contains("spikes")) {
      for (const Json& it : array_from_json(json.at("spikes"))) state.spikes.push_back(spike_from_json(it));
    }
    if (!json.at("trainer_policy").is_null())
      state.trainer_policy = json.at("trainer_policy").get<Settings>();
  });
  return state;
}

std::optional<StoreState> read_state(const Context& context) {
  const Path path = context.directory / state_name;
  try {
    const auto text = read_file(*context.fs, path, limits::json_bytes);
    if (!text) return std::nullopt;
    return parse_state(*text);
  } catch (const Error& error) {
    if (error.code() != ErrorCode::damaged) fail(error.code(), "{}: {}", state_name, error.what());
    fail(error.code(), "{} is damaged: {}; `ckpt repair` rebuilds it", path.native(), error.what());
  }
}

std::string encode_writer(const WriterRecord& writer) {
  return seal(writer_format, {{"token", writer.token},
                              {"host", writer.host.name},
                              {"boot", writer.host.boot},
                              {"pid", writer.pid},
                              {"started", format_timestamp(writer.started)},
                              {"phase", phase_names.at(static_cast<std::size_t>(writer.phase))},
                              {"pid_namespace", writer.pid_namespace},
                              {"pid_started", writer.pid_started},
                              {"manager", writer.has_manager},
                              {"supervised", writer.is_supervised},
                              {"asked_to_stop", writer.is_asked_to_stop}});
}

WriterRecord parse_writer(std::string_view text) {
  WriterRecord writer;
  unseal(text, writer_format, [&](const Json& json) {
    const auto phase =
        std::ranges::find(phase_names, json.at("phase").get<std::string>()) - phase_names.begin();
    if (phase == std::ssize(phase_names)) fail(ErrorCode::damaged, "it has an unknown phase");
    writer = {json.at("token"),
              {json.at("host"), json.at("boot")},
              count_from_json(json.at("pid")),
              timestamp_from_json(json.at("started")),
              static_cast<WriterRecord::Phase>(phase),
              json.value("pid_namespace", ""),
              json.value("pid_started", std::uint64_t{0}),
              json.value("manager", true),
              json.value("supervised", false),
              json.value("asked_to_stop", false)};
  });
  return writer;
}

std::optional<WriterRecord> read_writer(const Context& context) {
  try {
    const auto text = read_file(*context.fs, context.directory / writer_name, limits::json_bytes);
    if (text) return parse_writer(*text);
  } catch (const Error& error) {
    if (error.code() != ErrorCode::damaged) throw;
  }
  return std::nullopt;
}

}  // namespace ckpt::internal
