#include "ranks/joint_read.hpp"

#include "formats/fail.hpp"
#include "formats/native/limits.hpp"
#include "ranks/message.hpp"

namespace ckpt::internal {
namespace {

Round next_restore_round(Team& team) { return team.next_round("restore", 0, "to resume"); }

// The leader holds the checkpoint open, so a follower takes no lock of its own.
void use_as_follower(const Context& context, const Path& folder, std::size_t workers,
                     const UseCheckpoint& use) {
  const auto text = read_file(*context.fs, folder / manifest_name, limits::json_bytes);
  if (!text)
    fail(ErrorCode::io,
         "rank 0 is reading {}, but this rank can't see it; check that every host mounts that directory",
         folder.native());
  const Manifest manifest = parse_manifest(*text);
  TensorReader reader(open_files(*context.fs, folder, manifest), workers);
  use(reader, manifest.metadata);
}

// The leader ends the search with an empty message, or with its failure.
std::optional<std::string> follow_search(Team& team, const Context& context, const SearchOptions& search,
                                         const UseCheckpoint& use, const ReadElsewhere& read_elsewhere) {
  std::optional<std::string> id;
  while (true) {
    const Round round = next_restore_round(team);
    const Value proposed = team.receive(round);
    if (proposed.is_none()) return id;
    id = proposed.as<std::string>();
    const Outcome outcome = outcome_of([&] {
      if (read_elsewhere && !context.fs->status(context.directory / *id / manifest_name)) {
        read_elsewhere(*id, use);
      } else {
        use_as_follower(context, context.directory / *id, search.workers, use);
      }
      return Value();
    });
    team.send(round, outcome.message);
  }
}

void propose(Team& team, OpenCheckpoint& checkpoint, const UseCheckpoint& use) {
  const Round round = next_restore_round(team);
  team.broadcast(round, checkpoint.info.id);
  const Outcome own = outcome_of([&] {
    use(checkpoint.reader, checkpoint.info.metadata.value_or(Metadata{}));
    return Value();
  });
  const List outcomes = team.gather(round, own.message);
  own.rethrow();
  try {
    throw_first_failure(outcomes);
  } catch (const Error& error) {
    if (error.code() != ErrorCode::damaged) throw;
    // The other rank may only have a stale view, so the leader looks for the damage itself before the damage
    // is recorded.
    try {
      checkpoint.reader.verify();
    } catch (const Error& own_error) {
      throw own_error.code() == ErrorCode::damaged ? error : own_error;
    }
    fail(ErrorCode::io,
         "{}; rank 0 reads it whole, so the checkpoint is not damaged, and the other rank may have a stale "
         "view of the directory",
         error.what());
  }
}

}  // namespace

std::optional<std::string> use_newest_together(Team& team, const std::function<Catalog&()>& catalog,
                                               const Context& context, const SearchOptions& search,
                                               const UseCheckpoint& use,
                                               const ReadElsewhere& read_elsewhere) {
  if (!team.is_leader()) return follow_search(team, context, search, use, read_elsewhere);
  std::optional<std::string> id;
  const Outcome end = outcome_of([&] {
    id = use_newest_good(catalog(), search,
                         [&](OpenCheckpoint& checkpoint) { propose(team, checkpoint, use); });
    return Value();
  });
  team.broadcast(next_restore_round(team), end.message);
  end.rethrow();
  return id;
}

}  // namespace ckpt::internal
