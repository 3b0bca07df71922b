#include "ranks/joint_save.hpp"

#include "formats/fail.hpp"
#include "formats/native/limits.hpp"
#include "formats/tree/walk.hpp"
#include "pipeline/shares.hpp"
#include "ranks/message.hpp"
#include "ranks/own_state.hpp"
#include "ranks/patience.hpp"
#include "store/names.hpp"

namespace ckpt::internal {
namespace {

NamedTensorIds boxes_of(const Snapshot& snapshot) {
  NamedTensorIds boxes;
  for (std::size_t id = 0; id < snapshot.tensors.size(); ++id) {
    // The leader's own tensors are those of the state's main tree.
    if (snapshot.is_written[id] && (snapshot.seat.rank == 0 || is_shared(snapshot.tensors[id])))
      boxes.emplace_back(snapshot.names[id], id);
  }
  return boxes;
}

Value write_report(const JointSave& save, const Path& folder, const OwnState& own) {
  const Written& written = save.write_data(folder / data_name(save.team.rank()));
  sync_directory(*save.context.fs, folder);  // here, since the leader's fsync may not reach this host's entry
  return Map{{"share", encode_share(written, boxes_of(save.snapshot), own.values)},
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

std::string joint_trees(const Snapshot& snapshot, const JoinedShares& joined) {
  Map state = map_leaves(snapshot.state, "", [&](const std::string& /*path*/, const Value& leaf) -> Value {
                const auto* tensor = leaf.get_if<SavedTensor>();
                return tensor ? joined.named(snapshot.names[tensor->id]) : leaf;
              }).as<Map>();
  Map ranks;
  for (std::size_t rank = 1; rank < joined.own.size(); ++rank)
    ranks.set(static_cast<std::int64_t>(rank), joined.own[rank]);
  state.set(ranks_name, Tagged(ranks_tag, std::move(ranks)));
  return encode_trees(std::move(state), snapshot.config);
}

// Another host may take a while to see the folder. And it must be this attempt's, not a later one's.
void wait_for_folder(const JointSave& save, const Path& folder, const Value& origin_checksum) {
  Patience patience(save.meeting.timeout_seconds / 2, save.team.size());
  do {
    if (const auto verdict = save.team.board().peek(save.meeting.about("verdict").key))
      throw_if_failure(*verdict);
    const auto origin = read_file(*save.context.fs, folder / origin_name, limits::json_bytes);
    if (origin && origin_checksum == checksum_of(bytes_of(*origin))) return;
  } while (patience.pause());
  fail(ErrorCode::io, "{}, which rank 0 has made, can't be seen here", folder.native());
}

// A file that came after the leader had cleared the folder would be nobody's to delete.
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
    // Ignored: it is gone, or another late rank has yet to do the same.
  }
}

}  // namespace

std::string JointSave::lead(StoreWriter& writer, std::set<std::string>& warned) const {
  const std::vector<std::string> earlier_keys = team.take_announced();
  Manifest manifest;
  team.decide(meeting.about("folder"), [&] {
    Map digests = digests_of(snapshot, samples);
    manifest = writer.begin(metadata);
    return List{manifest.identity.id, manifest.file(origin_name)->checksum.value_or(0), std::move(digests)};
  });
  const auto fill = [&](const Path& folder, Manifest& /*the same*/) {
    std::exception_ptr thrown;
    const List reports =
        team.gather(meeting, outcome_of([&] { return write_report(*this, folder, {}); }, thrown));
    if (thrown) std::rethrow_exception(thrown);
    throw_first_failure(reports);
    for (const std::string& key : earlier_keys) team.board().take(key);
    List shares;
    for (std::size_t rank = 0; rank < reports.size(); ++rank) {
      shares.push_back(reports[rank].as<Map>().at("share"));
      note_findings(reports[rank].as<Map>(), rank, manifest.metadata, context.log, warned);
    }
    const JoinedShares joined(shares);
    write_index(joined.written, joint_trees(snapshot, joined), *context.fs, folder, manifest);
  };
  team.decide(meeting.about("verdict"), [&] { return writer.finish(manifest, fill), Value(); });
  return manifest.identity.id;
}

std::string JointSave::follow() const {
  const List attempt = team.hear(meeting.about("folder")).as<List>();
  const Path folder = context.directory / attempt.at(0).as<std::string>();
  const auto write = [&] {
    const OwnState own = own_state(snapshot, samples, attempt.at(2).as<Map>());
    wait_for_folder(*this, folder, attempt.at(1));
    return write_report(*this, folder, own);
  };
  std::exception_ptr thrown;
  team.report(meeting, outcome_of(write, thrown));
  try {
    team.hear(meeting.about("verdict"));
  } catch (const Error&) {
    clear_late_file(*this, folder);
    throw;
  }
  return folder.filename();
}

void withdraw_from_save(Team& team, const Meeting& meeting, const std::exception_ptr& cause) noexcept {
  try {
    team.leads() ? team.announce(meeting.about("folder"), failure_of(cause))
                 : team.report(meeting, failure_of(cause));
  } catch (...) {
    // Ignored: then they find out by their timeout.
  }
}

}  // namespace ckpt::internal
