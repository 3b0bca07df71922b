#include "ranks/joint_read.hpp"

#include "formats/fail.hpp"
#include "formats/native/limits.hpp"
#include "ranks/message.hpp"

namespace ckpt::internal {
namespace {

Meeting next_round(Team& team) { return team.meeting("restore", 0, "to resume"); }

// The leader holds it open, so no lock is needed here, nor a look at other ranks' files.
void use_as_follower(const Context& context, const Path& folder, std::size_t workers,
                     const UseCheckpoint& use) {
  const auto text = read_file(*context.fs, folder / manifest_name, limits::json_bytes);
  if (!text) fail(ErrorCode::io, "{}, which rank 0 has open, can't be seen here", folder.native());
  const Manifest manifest = parse_manifest(*text);
  TensorReader reader(open_files(*context.fs, folder, manifest), workers);
  use(reader, manifest.metadata);
}

std::optional<std::string> follow_proposals(Team& team, const Context& context, const Search& search,
                                            const UseCheckpoint& use) {
  std::optional<std::string> id;
  std::exception_ptr thrown;
  while (true) {
    const Meeting round = next_round(team);
    const Value proposal = team.hear(round);
    if (proposal.is_none()) return id;
    id = proposal.as<std::string>();
    const auto attempt = [&] {
      return use_as_follower(context, context.directory / *id, search.workers, use), Value();
    };
    team.report(round, outcome_of(attempt, thrown));
  }
}

}  // namespace

std::optional<std::string> use_newest_together(Team* team, const std::function<Catalog&()>& catalog,
                                               const Context& context, const Search& search,
                                               const UseCheckpoint& use) {
  if (team && !team->leads()) return follow_proposals(*team, context, search, use);
  const auto propose = [&](OpenCheckpoint& checkpoint) {
    const auto attempt = [&] {
      return use(checkpoint.reader, checkpoint.info.metadata.value_or(Metadata{})), Value();
    };
    if (!team) return static_cast<void>(attempt());
    const Meeting round = next_round(*team);
    team->announce(round, checkpoint.info.id);
    std::exception_ptr thrown;
    const List outcomes = team->gather(round, outcome_of(attempt, thrown));
    if (thrown) std::rethrow_exception(thrown);
    throw_first_failure(outcomes);
  };
  std::optional<std::string> id;
  std::exception_ptr thrown;
  const Value end =
      outcome_of([&] { return id = use_newest_good(catalog(), search, propose), Value(); }, thrown);
  if (team) team->announce(next_round(*team), end);
  if (thrown) std::rethrow_exception(thrown);
  return id;
}

}  // namespace ckpt::internal
