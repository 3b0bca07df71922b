#include "trainer/join.hpp"

#include <algorithm>

#include "base/host.hpp"
#include "formats/fail.hpp"
#include "ranks/backoff.hpp"
#include "ranks/launcher.hpp"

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

Value count_by_host(const List& hosts) {
  Map counts;
  for (const Value& value : hosts) {
    const auto& host = value.as<std::string>();
    const Value* count = counts.find(host);
    counts.set(host, count ? count->as<std::int64_t>() + 1 : 1);
  }
  return counts;
}

}  // namespace

Joined join_ranks(const Context& context, const Options& options, const Tracked& tracked, Team& team,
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
  const std::string& host = Host::current().boot;
  const auto check_and_name_host = [&] {
    check_same_directory(context, team, facts.at(0).as<std::string>());
    return Value(host);
  };
  const Value counts = team.all_reduce(round, check_and_name_host, count_by_host);
  return {parse_batch_sizes(facts.at(2).as<std::string>()),
          team.is_alone() ? local_world_size()
                          : static_cast<std::uint64_t>(counts.as<Map>().at(host).as<std::int64_t>())};
}

}  // namespace ckpt::internal
