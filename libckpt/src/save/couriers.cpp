#include "save/couriers.hpp"

#include <bit>
#include <utility>

#include "formats/fail.hpp"
#include "mirror/parts.hpp"
#include "mirror/upload_thread.hpp"
#include "ranks/message.hpp"

namespace ckpt::internal {
namespace {

constexpr double courier_poll_seconds = 0.05;
constexpr double sign_of_life_seconds = 1;

std::string request_key(int rank, std::int64_t number) {
  return fmt::format("courier/{}/request/{}", rank, number);
}
std::string answer_key(int rank, std::int64_t number) {
  return fmt::format("courier/{}/answer/{}", rank, number);
}
std::string alive_key(int rank) { return fmt::format("courier/{}/alive", rank); }

Value file_to_value(const DataFile& file) {
  List chunks;
  for (const Chunk& chunk : file.chunks) {
    for (const std::uint64_t number : {chunk.offset, std::uint64_t{chunk.size}, chunk.checksum})
      chunks.emplace_back(std::bit_cast<std::int64_t>(number));
  }
  return List{file.entry.name, file.entry.size, std::move(chunks)};
}

DataFile file_from_value(const List& fields) {
  const auto number = [](const Value& it) { return std::bit_cast<std::uint64_t>(it.as<std::int64_t>()); };
  DataFile file{{fields.at(0).as<std::string>(), number(fields.at(1))}};
  const List& chunks = fields.at(2).as<List>();
  for (std::size_t next = 0; next + 2 < chunks.size(); next += 3) {
    file.chunks.push_back({.offset = number(chunks[next]),
                           .size = static_cast<std::uint32_t>(number(chunks[next + 1])),
                           .checksum = number(chunks[next + 2])});
  }
  return file;
}

}  // namespace

Couriers::Couriers(const Team& team, const std::vector<int>& ranks) : team_(team) {
  for (const int rank : ranks) requests_[rank] = 0;
}

void Couriers::ask(int rank, const Value& request) {
  team_.messages().post(request_key(rank, requests_.at(rank) + 1), request);
  ++requests_.at(rank);
}

// An upload may take hours, so the timeout runs from the courier's last sign of life.
Value Couriers::answer_of(int rank, const Tick& tick) const {
  std::optional<Value> last_sign;
  for (double since = steady_seconds();; sleep_seconds(courier_poll_seconds)) {
    const bool has_left = team_.has_left(rank);
    if (const auto answer = team_.messages().take(answer_key(rank, requests_.at(rank))))
      return with_context(fmt::format("rank {}", rank), [&] { return throw_if_failure(*answer); });
    if (const auto sign = team_.messages().peek(alive_key(rank)); sign != std::exchange(last_sign, sign))
      since = steady_seconds();
    if (has_left || steady_seconds() > since + team_.timeout_seconds() + sign_of_life_seconds)
      fail(ErrorCode::rank_lost, "rank {} does not answer, and is needed to upload its host's files", rank);
    tick(0);
  }
}

std::set<std::string> Couriers::find(const std::string& id, const std::vector<FileEntry>& files,
                                     const Tick& tick) {
  List wanted;
  for (const FileEntry& file : files) wanted.push_back(file_to_value({file}));
  for (const auto& [rank, count] : requests_) ask(rank, Map{{"id", id}, {"files", wanted}, {"send", false}});
  std::set<std::string> found;
  holders_.clear();
  for (const auto& [rank, count] : requests_) {
    const Value names = answer_of(rank, tick);
    for (const Value& name : names.as<List>()) holders_[*found.insert(name.as<std::string>()).first] = rank;
  }
  return found;
}

void Couriers::start_sending(const std::string& id, const std::vector<DataFile>& files) {
  std::map<int, List> shares;
  for (const DataFile& file : files) shares[holders_.at(file.entry.name)].push_back(file_to_value(file));
  sending_.clear();
  for (auto& [rank, share] : shares) {
    ask(rank, Map{{"id", id}, {"files", std::move(share)}, {"send", true}});
    sending_.push_back(rank);
  }
}

// All couriers have stopped before a failure is thrown, so that none writes into a folder that is being
// cleared.
void Couriers::wait(const Tick& tick) {
  std::exception_ptr failure;
  for (const int rank : std::exchange(sending_, {})) {
    try {
      answer_of(rank, tick);
    } catch (const Error&) {
      if (!failure) failure = std::current_exception();
    }
  }
  if (failure) std::rethrow_exception(failure);
}

Courier::~Courier() {
  is_stopping_ = true;
  thread_.join();
}

Value Courier::answer(const Map& request) const {
  const Context& local = link_.local;
  const auto& id = request.at("id").as<std::string>();
  const Path folder = parts_folder(local, id);
  std::vector<DataFile> files;
  List names;
  for (const Value& file : request.at("files").as<List>()) {
    const FileEntry& entry = files.emplace_back(file_from_value(file.as<List>())).entry;
    if (local.fs->status(folder / entry.name)) names.emplace_back(entry.name);
  }
  if (request.at("send").as<bool>())
    check_and_put(*local.fs, link_.mirror.remote(), folder.parent_path(), id, files);
  return names;
}

void Courier::run() {
  double last_sign = 0;
  link_.mirror.remote().tick = [&](std::uint64_t /*bytes*/) {
    if (is_stopping_) throw Cancelled();
    if (steady_seconds() < last_sign + sign_of_life_seconds) return;
    team_.messages().post(alive_key(team_.rank()), last_sign = steady_seconds());
  };
  for (std::int64_t number = 1; !is_stopping_; sleep_seconds(courier_poll_seconds)) {
    try {
      const auto request = team_.messages().take(request_key(team_.rank(), number));
      if (!request) continue;
      const std::string key = answer_key(team_.rank(), number++);
      team_.messages().post(key, outcome_of([&] { return answer(request->as<Map>()); }).message);
    } catch (const std::exception&) {
      // Ignored: the ranks' store is gone, which the next save reports.
    }
  }
}

}  // namespace ckpt::internal
