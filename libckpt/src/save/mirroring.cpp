#include "save/mirroring.hpp"

#include <fmt/ranges.h>

#include <algorithm>
#include <utility>

#include "base/interrupt.hpp"
#include "base/names.hpp"
#include "events/events.hpp"
#include "formats/fail.hpp"
#include "formats/native/limits.hpp"
#include "mirror/arrivals.hpp"
#include "mirror/parts.hpp"
#include "ranks/message.hpp"

namespace ckpt::internal {
namespace {

constexpr const char* status_key = "mirror/status";
constexpr double status_poll_seconds = 0.05;
constexpr double follower_grace_seconds = 3;  // A launcher ends rank 0 once another rank has exited.
constexpr std::size_t most_ids_named = 8;

class Outage : public Error {
 public:
  using Error::Error;
};

bool is_lasting(const Error& error) {
  return dynamic_cast<const Refusal*>(&error) || dynamic_cast<const SetupError*>(&error);
}

Value keep_to_value(const PartsToKeep& keep) {
  return List{keep.store, keep.writer, keep.last_committed, List(keep.ids.begin(), keep.ids.end())};
}

PartsToKeep keep_from_value(const List& fields) {
  PartsToKeep keep{fields.at(0).as<std::string>(), fields.at(1).as<std::string>(),
                   fields.at(2).as<std::int64_t>()};
  for (const Value& id : fields.at(3).as<List>()) keep.ids.push_back(id.as<std::string>());
  return keep;
}

// No fault in cleaning up may stop a save. An empty plan removes nothing.
PartsToKeep keep_or_all(const Link& link) {
  try {
    return parts_to_keep(link.local, link.mirror);
  } catch (const Error&) {
    return {};
  }
}

void remove_parts_or_warn(const Context& context, const PartsToKeep& keep) {
  try {
    remove_other_parts(context, keep);
  } catch (const Error& error) {
    context.log.warn("{}", error.what());
  }
}

std::string describe_backlog(const Context& context) {
  std::vector<std::string> ids;
  try {
    ids = not_arrived(Catalog(context));
  } catch (const Error&) {
    return "what was saved last has";
  }
  if (ids.empty()) return "the newest log and state have";
  const std::size_t unnamed = ids.size() - std::min(ids.size(), most_ids_named);
  return fmt::format("{}{} {}", unnamed > 0 ? fmt::format("{} checkpoints and ", unnamed) : "",
                     fmt::join(std::span(ids).subspan(unnamed), ", "), ids.size() == 1 ? "has" : "have");
}

}  // namespace

Tick busy_tick(const Team& team) {
  return [&team](std::uint64_t /*bytes*/) {
    check_interrupt();
    team.note_busy();
  };
}

std::unique_ptr<Mirroring> Mirroring::open(const Context& context, const Options& options, Team& team,
                                           WriterKind kind) {
  if (options.mirror.empty()) return nullptr;
  const Address address = with_context("mirror", [&] { return parse_address(options.mirror); });
  if (address.kind == Address::Kind::directory &&
      (context.fs->resolve(address.path) == context.fs->resolve(context.directory) ||
       is_same_file(*context.fs, address.path, context.directory)))
    fail(ErrorCode::invalid_argument, "{} can't be its own mirror", address.text);
  try {
    auto mirroring = std::make_unique<Mirroring>(context, options, team, address);
    if (team.is_leader() && kind == WriterKind::trainer) mirroring->probe();
    return mirroring;
  } catch (const SetupError& error) {
    if (kind == WriterKind::trainer) throw;
    context.log.warn("{}; this checkpoint is not mirrored", error.what());
    return nullptr;
  }
}

Mirroring::Mirroring(const Context& context, const Options& options, Team& team, const Address& address)
    : context_(context),
      team_(team),
      timeout_seconds_(options.mirror_timeout_seconds),
      mirror_(context, address),
      link_{context, mirror_},
      upload_mirror_(mirror_.second_connection()),
      upload_link_{context, upload_mirror_} {
  mirror_.remote().tick = busy_tick(team);
}

void Mirroring::probe() const {
  try {
    mirror_.remote().list(std::string(records_folder_name));
  } catch (const SetupError&) {
    throw;
  } catch (const Error&) {
    // Ignored: the resume decides what to do about an outage.
  }
}

void Mirroring::set_separate_disks(const std::vector<int>& couriers) {
  has_separate_disks_ = true;
  if (team_.is_leader()) couriers_.emplace(team_, couriers);
  if (std::ranges::count(couriers, team_.rank()) > 0) courier_.emplace(upload_link_, team_);
}

// The uploader is created on first use, because it needs the directory and the other hosts.
Uploader& Mirroring::uploader() {
  if (!uploader_) uploader_.emplace(upload_link_, true, couriers_ ? &*couriers_ : nullptr);
  return *uploader_;
}

// Only an Outage lets the run go on from the local disk. Once the mirror is known to be ahead of that disk,
// no error counts as an Outage.
std::shared_ptr<MirrorScan> Mirroring::merge_and_claim(int tries_left) {
  std::shared_ptr<MirrorScan> scan;
  try {
    scan = mirror_.scan();
    uploader().lock_directory();  // If a sync has the lock, the claim below ends that.
    merge_from_mirror(link_, *scan, Merge::follow);
  } catch (const Error& error) {
    const bool may_pass =
        !is_lasting(error) && (error.code() == ErrorCode::io || error.code() == ErrorCode::no_space);
    if (!may_pass || (scan && is_behind(Catalog(context_), *scan))) throw;
    throw Outage(error.code(), error.what());
  }
  is_in_outage_ = false;
  try {
    scan = uploader().ownership().claim(*scan, Merge::follow);
  } catch (const Error& error) {
    if (is_lasting(error)) throw;
    if (error.code() == ErrorCode::busy && tries_left > 1) return merge_and_claim(tries_left - 1);
    // A mirror that is full can still be read. The uploads try again, and warn.
  }
  return uploader().send_resume_point() ? mirror_.scan() : scan;
}

std::unique_ptr<MirrorResume> Mirroring::connect(StoreWriter& writer) {
  {
    const std::scoped_lock guard(mutex_);
    thread_.reset();
  }
  upload_mirror_.remote().tick = busy_tick(team_);
  std::shared_ptr<MirrorScan> scan;
  const Outcome merge = outcome_of([&] {
    scan = merge_and_claim();
    return Value();
  });
  writer.reopen();  // The state may have changed before a failure too.
  try {
    merge.rethrow();
    return std::make_unique<MirrorResume>(link_, std::move(scan));
  } catch (const Outage& error) {
    if (!writer.catalog().has_checkpoints() || has_separate_disks_) {
      fail(error.code(),
           "{}; {} has no whole checkpoint of its own, and a run does not start from zero while its mirror "
           "can't be read",
           error.what(), context_.directory.native());
    }
    note_outage(writer, error);
    return nullptr;
  }
}

std::unique_ptr<BothPlaces> Mirroring::look_at_both() const {
  create_directories(*context_.fs, context_.directory);
  const Catalog local(context_);
  std::shared_ptr<MirrorScan> scan;
  try {
    scan = mirror_.scan();
  } catch (const Error&) {
    if (local.has_checkpoints()) return nullptr;
    throw;
  }
  auto both = std::make_unique<BothPlaces>(context_, mirror_, scan->files());
  assume_merged_state(both->catalog, local, *scan);
  return both;
}

void Mirroring::note_outage(StoreWriter& writer, const Error& error) {
  is_in_outage_ = true;
  context_.log.warn("{}; going on from the local disk, where checkpoints wait until the mirror answers again",
                    error.what());
  note_event(context_, "mirror behind", "", error.what());
  try {
    mark_as_mirrored(link_);
  } catch (const Error& local_error) {
    context_.log.warn("{}", local_error.what());  // A full disk must not stop a resume.
  }
  writer.reopen();
}

bool Mirroring::connect_new_run(StoreWriter& writer) {
  try {
    if (mirror_.scan()->catalog().has_checkpoints()) return false;
    connect(writer);
  } catch (const Error& error) {
    note_outage(writer, error);
  }
  return true;
}

bool Mirroring::connect_single_save(StoreWriter& writer) {
  try {
    return connect(writer) != nullptr;
  } catch (const Refusal& refusal) {
    context_.log.warn("{}; this checkpoint is not mirrored", refusal.what());
  } catch (const Error& error) {
    note_outage(writer, error);
  }
  return false;
}

void Mirroring::start_uploads() {
  is_started_ = true;
  if (!team_.is_leader()) return;
  const std::scoped_lock guard(mutex_);
  if (!thread_)
    thread_.emplace(upload_link_, uploader(), sequence_, is_in_outage_,
                    std::bind_front(&Mirroring::report, this));
}

void Mirroring::note_saved(std::int64_t sequence) {
  sequence_ = sequence;
  note_change();
}

void Mirroring::note_change() {
  const std::scoped_lock guard(mutex_);
  if (thread_) thread_->wake(sequence_);
}

Value Mirroring::plan_parts(const Manifest& begun) const {
  const std::string& id = begun.identity.id;
  PartsToKeep keep = keep_or_all(link_);
  keep.ids.push_back(id);
  remove_parts_or_warn(context_, keep);
  return List{
      read_file(*context_.fs, parts_folder(context_, id) / origin_name, limits::json_bytes).value_or(""),
      keep_to_value(keep)};
}

void Mirroring::prepare_parts(const std::string& id, const Value& plan) const {
  if (!courier_) return create_directories(*context_.fs, parts_folder(context_, id), Owner::directory);
  remove_parts_or_warn(context_, keep_from_value(plan.as<List>().at(1).as<List>()));
  begin_parts(context_, id, plan.as<List>().at(0).as<std::string>());
}

void Mirroring::report(const UploadStatus& status) const {
  if (team_.is_alone()) return;
  try {
    const PartsToKeep keep =
        has_separate_disks_ && status.is_final ? keep_or_all(upload_link_) : PartsToKeep{};
    team_.messages().post(status_key,
                          List{status.sequence, status.problem, status.is_final, keep_to_value(keep)});
  } catch (const std::exception&) {
    // Ignored: the ranks' store is gone, so no rank is waiting on it.
  }
}

std::string Mirroring::wait_as_leader(double seconds, bool once) {
  const std::string problem = thread_ ? thread_->wait(seconds, once) : "";
  if (has_separate_disks_) remove_parts_or_warn(context_, keep_or_all(link_));
  return problem.empty() ? ""
                         : fmt::format("{} not reached {}: {}", describe_backlog(context_),
                                       mirror_.address().text, problem);
}

std::string Mirroring::wait_as_follower(double seconds, bool once) const {
  std::string problem = "rank 0 has not reported its arrival";
  for (const double deadline = steady_seconds() + seconds + (seconds > 0 ? follower_grace_seconds : 0);;
       sleep_seconds(status_poll_seconds)) {
    const bool has_left = team_.has_left(0);
    const std::optional<Value> message = team_.messages().peek(status_key);
    if (message && message->as<List>().at(0).as<std::int64_t>() >= sequence_) {
      const List& status = message->as<List>();
      problem = status.at(1).as<std::string>();
      if (courier_) remove_parts_or_warn(context_, keep_from_value(status.at(3).as<List>()));
      if (once || status.at(2).as<bool>()) break;
    }
    if (has_left || steady_seconds() >= deadline) break;
    check_interrupt();
  }
  return problem.empty()
             ? ""
             : fmt::format("what was saved last has not reached {}: {}", mirror_.address().text, problem);
}

void Mirroring::wait(Wait why) {
  const bool is_needed =
      has_separate_disks_ || why == Wait::stop || (team_.is_leader() && why != Wait::durable);
  // A preemption, close() and the destructor follow each other, and share one timeout.
  const bool is_out_of_time =
      gave_up_ && gave_up_->first == sequence_ && gave_up_->second != Wait::durable && gave_up_->second < why;
  const bool throws = has_separate_disks_ && why < Wait::close;
  if (!is_started_ || !is_needed || (is_out_of_time && !throws) || is_closed_) return;
  const double seconds = is_out_of_time ? 0 : timeout_seconds_;
  const std::string problem = team_.is_leader() ? wait_as_leader(seconds, why == Wait::end)
                                                : wait_as_follower(seconds, why == Wait::end);
  gave_up_ = problem.empty() ? std::nullopt : std::optional(std::pair(sequence_.load(), why));
  is_closed_ = why == (team_.is_leader() ? Wait::close : Wait::commit) && problem.empty();
  if (problem.empty()) return;
  if (throws)
    fail(ErrorCode::io, "{}; the hosts share no disk, so a save is committed only once it is in the mirror",
         problem);
  if (team_.is_leader()) context_.log.warn("{}", problem);
}

}  // namespace ckpt::internal
