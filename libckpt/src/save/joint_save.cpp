#include "save/joint_save.hpp"

#include "base/names.hpp"
#include "formats/fail.hpp"
#include "formats/native/limits.hpp"
#include "formats/tree/tagged.hpp"
#include "formats/tree/walk.hpp"
#include "mirror/parts.hpp"
#include "pipeline/missing_values.hpp"
#include "pipeline/per_rank_state.hpp"
#include "pipeline/rank_output.hpp"
#include "pipeline/scattered.hpp"
#include "ranks/backoff.hpp"
#include "ranks/message.hpp"

namespace ckpt::internal {
namespace {

NamedTensorIds global_tensors_of(const Snapshot& snapshot) {
  NamedTensorIds tensors;
  for (std::size_t id = 0; id < snapshot.is_written.size(); ++id) {
    // The leader's per-rank tensors count too, because they stand in the state's main tree.
    if (snapshot.is_written[id] && (snapshot.partition.rank == 0 || is_global(snapshot.tensors[id])))
      tensors.emplace_back(snapshot.names[id], id);
  }
  return tensors;
}

Value write_report(const JointSave& save, const Path& folder, const PerRankState& own) {
  const Written& written = save.write_data(folder / data_name(save.team.rank()));
  // Each rank syncs the folder, because the leader's fsync may not cover an entry made on another host.
  sync_directory(*save.context.fs, folder);
  return Map{{"output", encode_rank_output(written, global_tensors_of(save.snapshot), own.values)},
             {"differing", List(own.differing.begin(), own.differing.end())},
             {"finite", save.metadata.finite},
             {"alarm", save.metadata.alarm},
             {"suspect", save.suspect ? save.suspect() : ""}};
}

void note_findings(const Map& report, std::size_t rank, Metadata& metadata, const Log& log,
                   std::set<std::string>& warned) {
  metadata.finite &= report.at("finite").as<bool>();
  metadata.alarm |= report.at("alarm").as<bool>();
  const auto& suspect = report.at("suspect").as<std::string>();
  if (metadata.suspect.empty() && !suspect.empty())
    metadata.suspect = fmt::format("rank {}: {}", rank, suspect);
  for (const Value& part : report.at("differing").as<List>()) {
    if (!warned.insert(part.as<std::string>()).second) continue;
    log.warn(
        "'{}' differs between ranks 0 and {}, and only one copy of each value is stored; track it per rank",
        part.as<std::string>(), rank);
  }
}

Map joint_state(const Snapshot& snapshot, const MergedOutputs& merged) {
  Map state = map_leaves(snapshot.state, "", [&](const std::string& /*path*/, const Value& leaf) -> Value {
                const auto* tensor = leaf.get_if<SavedTensor>();
                return tensor ? merged.named(snapshot.names[tensor->id]) : leaf;
              }).as<Map>();
  Map ranks;
  for (std::size_t rank = 1; rank < merged.own.size(); ++rank) {
    Map own;
    for (const auto& [path, value] : merged.own[rank]) {
      const Value* theirs = content_if(value, partial_tag);
      const Value* ours = state.find(path) ? content_if(state.at(path), partial_tag) : nullptr;
      if (ours && theirs) {
        state.set(path, Tagged(partial_tag, union_of(*ours, *theirs)));
      } else {
        own.set(path, value);
      }
    }
    ranks.set(static_cast<std::int64_t>(rank), std::move(own));
  }
  state.set(ranks_name, Tagged(ranks_tag, std::move(ranks)));
  const Value whole = map_tagged(state, partial_tag, [](const Value& part) { return part; });
  return map_tagged(whole, boxes_tag,
                    [&](const Value& name) -> Value { return merged.named(name.as<std::string>()); })
      .as<Map>();
}

// Another host may take a while to see the folder. The checksum proves that the folder belongs to this save,
// and not to a later one of the same name.
void wait_for_folder(const JointSave& save, const Path& folder, const Value& origin_checksum) {
  Backoff backoff(save.round.timeout_seconds / 2, save.team.size());
  do {
    if (const auto outcome = save.team.messages().peek(save.round.phase("outcome").key))
      throw_if_failure(*outcome);
    const auto origin = read_file(*save.context.fs, folder / origin_name, limits::json_bytes);
    if (origin && origin_checksum == checksum_of(bytes_of(*origin))) return;
  } while (backoff.pause());
  fail(ErrorCode::io,
       "{}, which rank 0 has made, can't be seen here; check that all ranks share that file system",
       folder.native());
}

// A follower may finish its file after the leader has removed the failed save. No origin would then prove the
// file to be ours, so the follower deletes it itself.
void clear_late_file(const JointSave& save, const Path& folder) {
  FileSystem& fs = *save.context.fs;
  try {
    if (fs.status(folder / origin_name) || fs.status(folder / manifest_name)) return;
    const std::string stem = Path(data_name(save.team.rank())).stem();
    for (const std::string& name : fs.list(folder)) {
      if (name.starts_with(stem) && is_checkpoint_file(name)) remove_file_if_there(fs, folder / name);
    }
    fs.remove_directory(folder);
  } catch (const Error&) {
    // Ignored: the folder is gone, or it still holds the file of another late rank.
  }
}

}  // namespace

SavedFolder JointSave::lead(const Lead& leader) const {
  Manifest manifest;
  team.decide(round.phase("folder"), [&] {
    Map digests = digests_of(snapshot, samples);
    manifest = leader.begun ? *leader.begun : leader.publisher.begin(metadata);
    return List{manifest.identity.id, manifest.file(origin_name)->checksum.value_or(0), std::move(digests),
                manifest.identity.sequence,
                mirroring && mirroring->has_separate_disks() ? mirroring->plan_parts(manifest) : Value()};
  });
  const auto fill = [&](const Path& folder, Manifest& /*manifest*/) {
    const Outcome own = outcome_of([&] { return write_report(*this, folder, {}); });
    const List reports = team.gather(round, own.message);
    own.rethrow();
    throw_first_failure(reports);
    for (const std::string& key : leader.earlier_keys) team.messages().take(key);
    List outputs;
    for (std::size_t rank = 0; rank < reports.size(); ++rank) {
      outputs.push_back(reports[rank].as<Map>().at("output"));
      note_findings(reports[rank].as<Map>(), rank, manifest.metadata, context.log, leader.warned);
    }
    const MergedOutputs merged(outputs);
    const Map state = joint_state(snapshot, merged);
    manifest.lacks_values = !missing_values(state).empty();
    write_index(merged.written, encode_trees(state, snapshot.config), *context.fs, folder, manifest);
  };
  team.decide(round.phase("outcome"), [&] {
    leader.publisher.commit(manifest, fill);
    return Value();
  });
  return {leader.publisher.folder_of(manifest), manifest.identity.sequence};
}

SavedFolder JointSave::follow() const {
  const List attempt = team.receive(round.phase("folder")).as<List>();
  const auto& id = attempt.at(0).as<std::string>();
  const Value& parts_plan = attempt.at(4);
  const Path folder = parts_plan.is_none() ? context.directory / id : parts_folder(context, id);
  const auto write = [&] {
    const PerRankState own = per_rank_state(snapshot, samples, attempt.at(2).as<Map>());
    parts_plan.is_none() ? wait_for_folder(*this, folder, attempt.at(1))
                         : mirroring->prepare_parts(id, parts_plan);
    return write_report(*this, folder, own);
  };
  team.send(round, outcome_of(write).message);
  try {
    team.receive(round.phase("outcome"));
  } catch (const Error&) {
    clear_late_file(*this, folder);
    throw;
  }
  return {folder, attempt.at(3).as<std::int64_t>()};
}

void withdraw_from_save(Team& team, const Round& round, const std::exception_ptr& cause) noexcept {
  try {
    if (team.is_leader()) {
      team.broadcast(round.phase("folder"), failure_of(cause));
    } else {
      team.send(round, failure_of(cause));
    }
  } catch (...) {
    // Ignored: the other ranks then find out by their timeout.
  }
}

}  // namespace ckpt::internal
