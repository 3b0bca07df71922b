#include "formats/fail.hpp"
#include "manager/run.hpp"
#include "ranks/patience.hpp"

namespace ckpt::internal {

// Not in the constructor: the framework, and with it the way to the other ranks, comes with what is tracked.
void Run::join() {
  if (has_joined_) return;
  if (leads()) sizes_ = read_batch_sizes(context_);
  if (seat_.ranks > 1) {
    std::shared_ptr<Ranks> ranks = options_.ranks;
    if (!ranks && tracked_.runtime) ranks = tracked_.runtime->ranks();
    if (!ranks) {
      fail(ErrorCode::invalid_state,
           "WORLD_SIZE is {}, and nothing that is tracked leads to the other ranks; set the option `ranks`, "
           "or "
           "switch `distributed` off",
           seat_.ranks);
    }
    Team& team = team_.emplace(ranks, options_.rank_timeout_seconds);
    const Meeting meeting = team.meeting("join", 0, "to open the run");
    const Value facts = team.decide(meeting.about("facts"), [this] {
      const auto token = saver_.with_writer([](StoreWriter& writer) { return writer.announced_token(); });
      return List{token, saver_.major_every(), encode_batch_sizes(sizes_)};
    });
    agreed_major_every_ = facts.as<List>().at(1).as<std::int64_t>();
    sizes_ = parse_batch_sizes(facts.as<List>().at(2).as<std::string>());
    team.agree(
        meeting, [&] { return check_shared_directory(facts.as<List>().at(0).as<std::string>()), Value(); },
        [](const List& /*all is well*/) { return Value(); });
    vote_.emplace(team);
  }
  has_joined_ = true;
  settle_micro_batch();
}

// NFS may go on for a minute saying that a new file is not there.
void Run::check_shared_directory(const std::string& writer_token) {
  if (leads() || writer_token.empty()) return;
  Patience patience(std::min(options_.rank_timeout_seconds / 2, 70.0), seat_.ranks);
  do {
    const auto writer = read_writer(context_);
    if (writer && writer->token == writer_token) return;
  } while (patience.pause());
  fail(ErrorCode::invalid_argument,
       "{} is not the directory that rank 0 has opened; all ranks need the same one",
       context_.directory.native());
}

bool Run::leader_chooses(const char* kind, std::int64_t step, const std::function<bool()>& choose) {
  if (!team_) return choose();
  // Not keyed by the step, so that a rank at another step finds out at once.
  const Meeting meeting = team_->meeting(kind, 0, fmt::format("to go on from step {}", step));
  const List choice = team_->decide(meeting, [&] { return List{step, choose()}; }).as<List>();
  if (choice.at(0) != Value(step)) {
    fail(ErrorCode::invalid_state,
         "rank {} is at step {} and rank 0 at step {}; all ranks must take the same steps", seat_.rank, step,
         describe(choice.at(0)));
  }
  return choice.at(1).as<bool>();
}

}  // namespace ckpt::internal
