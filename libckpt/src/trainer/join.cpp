#include "trainer/join.hpp"

#include <algorithm>
#include <cerrno>

#include "base/host.hpp"
#include "base/names.hpp"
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
       "WORLD_SIZE is {}, but the Manager has no way to reach the other ranks; set the option `ranks`, or "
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
       "{} is not the directory that rank 0 has opened; give all ranks one shared directory, or set the "
       "option `mirror` and give each host a local directory that is not on FUSE",
       context.directory.native());
}

// Finds out whether the ranks' directories differ. A stat may be answered from a cache, but an exclusive
// create is decided by the file system's server. So each rank tries to create a file that rank 0 has just
// made, and in each other directory exactly one rank succeeds. Returns those ranks.
std::vector<int> ranks_with_own_directory(const Context& context, Team& team, const Round& round) {
  FileSystem& fs = *context.fs;
  std::optional<Path> made;
  const auto create = [&](const std::string& name) {
    fs.create(context.directory / name)->close();
    made = context.directory / name;
  };
  const ScopeExit remove_probe([&] {
    try {
      if (made) fs.remove_file(*made);
    } catch (const Error&) {
      // Ignored: the next writer deletes the temporary file.
    }
  });
  const Value name = team.decide(round.phase("probe"), [&]() -> Value {
    create(fmt::format("{}.{}.tmp", writer_name, random_hex()));
    return fs.is_on_fuse(context.directory) ? Value() : Value(made.value_or("").filename().native());
  });
  // A FUSE mount of a bucket answers even that from its cache, so it proves nothing.
  const auto has_own = [&]() -> Value {
    if (team.is_leader() || name.is_none()) return false;
    create_directories(fs, context.directory);
    try {
      if (!fs.is_on_fuse(context.directory)) create(name.as<std::string>());
    } catch (const SystemError& error) {
      if (error.number() != EEXIST) throw;
    }
    return made.has_value();
  };
  const Value answers = team.all_reduce(round.phase("disks"), has_own, [](const List& all) { return all; });
  std::vector<int> ranks;
  for (int rank = 0; rank < team.size(); ++rank) {
    if (answers.as<List>().at(static_cast<std::size_t>(rank)).as<bool>()) ranks.push_back(rank);
  }
  return ranks;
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
    return List{token, publisher.major_every(), encode_batch_sizes(read_batch_sizes(context)),
                saver.mirroring() != nullptr};
  });
  const List& facts = message.as<List>();
  saver.set_agreed_major_every(facts.at(1).as<std::int64_t>());
  const std::string& host = Host::current().boot;
  const bool has_mirror = facts.at(3).as<bool>();
  const std::vector<int> couriers =
      has_mirror && !team.is_alone() ? ranks_with_own_directory(context, team, round) : std::vector<int>();
  const auto check_and_name_host = [&] {
    if (has_mirror != (saver.mirroring() != nullptr))
      fail(ErrorCode::invalid_argument,
           "the option `mirror` is set on only some of the ranks; give all ranks the same options");
    if (couriers.empty()) check_same_directory(context, team, facts.at(0).as<std::string>());
    return Value(host);
  };
  const Value counts = team.all_reduce(round, check_and_name_host, count_by_host);
  if (!couriers.empty()) saver.mirroring()->set_separate_disks(couriers);
  return {parse_batch_sizes(facts.at(2).as<std::string>()),
          team.is_alone() ? local_world_size()
                          : static_cast<std::uint64_t>(counts.as<Map>().at(host).as<std::int64_t>())};
}

}  // namespace ckpt::internal
