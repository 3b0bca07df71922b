#include "trainer/join.hpp"

#include <algorithm>

#include "formats/fail.hpp"
#include "ranks/backoff.hpp"

namespace ckpt::internal {
namespace {

// NFS may go on for a minute saying that a new file is not there.
constexpr double longest_cache_seconds = 70;

std::shared_ptr<Ranks> ranks_for(const Options& options, const Tracked& tracked, int world_size) {
  if (options.ranks) return options.ranks;
  if (auto ranks = tracked.runtime() ? tracked.runtime()->ranks() : nullptr) return ranks;
  fail(ErrorCode::invalid_state,
       "WORLD_SIZE is {}, and nothing that is tracked leads to the other ranks; set the option `ranks`, or "
       "switch `distributed` off",
       world_size);
}

void check_same_directory(const Context& context, const Team& team, const std::string& writer_token) {
  if (team.is_leader() || writer_token.empty()) return;
  Backoff backoff(std::min(team.timeout_seconds() / 2, longest_cache_seconds), team.size());
  do {
    const auto writer = read_writer(context);
    if (writer && writer->token == writer_token) return;
  } while (backoff.pause());
  fail(ErrorCode::invalid_argument,
       "{} is not the directory that rank 0 has opened; all ranks need the same one",
       context.directory.native());
}

}  // namespace

BatchSizes join_ranks(const Context& context, const Options& options, const Tracked& tracked, Team& team,
                      Saver& saver) {
  if (!team.is_alone()) team.connect(ranks_for(options, tracked, team.size()));
  const Round round = team.next_round("join", 0, "to open the run");
  const Value message = team.decide(round.phase("facts"), [&] {
    Publisher& publisher = saver.publisher();
    const auto token = publisher.with_writer([](StoreWriter& writer) { return writer.announced_token(); });
    return List{token, publisher.major_every(), encode_batch_sizes(read_batch_sizes(context))};
  });
  const List& facts = message.as<List>();
  saver.set_agreed_major_every(facts.at(1).as<std::int64_t>());
  team.barrier(round, [&] { check_same_directory(context, team, facts.at(0).as<std::string>()); });
  return parse_batch_sizes(facts.at(2).as<std::string>());
}

}  // namespace ckpt::internal
