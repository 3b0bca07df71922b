#include <sys/resource.h>

#include <csignal>
#include <set>

#include "events/thinning.hpp"
#include "support/process.hpp"
#include "support/rank_trainer.hpp"
#include "support/simulated_store.hpp"

namespace {

// Fails unless every line is one JSON value. Returns the "detail" of the events named "mark".
std::multiset<std::string> marks_in(const std::string& text) {
  REQUIRE(text.ends_with('\n'));
  std::multiset<std::string> marks;
  std::istringstream lines(text);
  for (std::string line; std::getline(lines, line);) {
    if (!nlohmann::json::accept(line)) FAIL("this line is not JSON: '" << line.substr(0, 80) << "'");
    if (const Json event = parse_event(line); event["event"] == "mark")
      marks.insert(text_in(event, "detail"));
  }
  return marks;
}

// Thinning drops all older events of this kind.
Json bulky_event(std::size_t bytes) { return {{"event", "deleted"}, {"detail", std::string(bytes, 'x')}}; }

std::ptrdiff_t line_count(const std::string& text) { return std::ranges::count(text, '\n'); }

}  // namespace

TEST_CASE("events: processes that append and thin at once leave valid lines, and lose none") {
  const TempDir temp;
  constexpr int appenders = 4, appends = 150;
  std::vector<pid_t> children;
  std::multiset<std::string> expected;
  for (int appender = 0; appender < appenders; ++appender) {
    for (int it = 0; it < appends; ++it) expected.insert(fmt::format("{} {}", appender, it));
    children.push_back(start_child([&] {
      for (int it = 0; it < appends; ++it) {
        const Json mark{{"event", "mark"}, {"detail", fmt::format("{} {}", appender, it)}};
        append_events({temp.path}, {bulky_event(30'000), mark});
      }
      return 0;
    }));
  }
  for (const pid_t child : children) CHECK(wait_for(child) == 0);
  CHECK(fs::file_size(temp / "events.jsonl") < appenders * appends * std::uintmax_t{30'000});
  CHECK(marks_in(read_text(temp / "events.jsonl")) == expected);
}

TEST_CASE("events: a line that is appended at any point of a thinning is kept once") {
  SimulatedFileSystem disk;
  const Context context = context_on(disk);
  const Path path = context.directory / "events.jsonl";
  create_directories(disk, context.directory);
  const bool has_locks = GENERATE(true, false);
  std::multiset<std::string> expected;
  disk.hook = [&](SimulatedFileSystem::Operation& operation) {
    if (operation.name == "append" || operation.name == "read") return;
    const std::string& detail = *expected.insert(std::to_string(expected.size()));
    disk.append_lines(path, dump({{"event", "mark"}, {"detail", detail}}, -1) + "\n");
    if (operation.name == "lock" && !has_locks) throw SystemError(ENOSYS, "lock", operation.path);
  };
  append_events(context, std::vector<Json>(90, bulky_event(100'000)));
  disk.hook = {};
  CHECK(expected.size() > 5);
  CHECK(marks_in(*read_file(disk, path, max_event_bytes / 2)) == expected);
}

TEST_CASE("events: a short write is reported once, and leaves no part of a line") {
  const TempDir temp;
  const int status = wait_for(start_child([&] {
    Warnings warnings;
    const Context context{temp.path, Log(warnings.logger())};
    const rlimit limit{2500, 2500};
    expect(std::signal(SIGXFSZ, SIG_IGN) != SIG_ERR && setrlimit(RLIMIT_FSIZE, &limit) == 0);
    append_events(context, std::vector<Json>(3, bulky_event(1000)));
    expect(warnings.text().find("events will be missing") != std::string::npos);
    append_events(context, std::vector<Json>(1, bulky_event(1000)));
    note_event(context, "mark", "", "fits");
    expect(line_count(warnings.text()) == 1);
    return 0;
  }));
  CHECK(status == 0);
  CHECK(marks_in(read_text(temp / "events.jsonl")).contains("fits"));
  CHECK(line_count(read_text(temp / "events.jsonl")) == 3);
}

TEST_CASE("events: a holder of the lock that never lets go stops no appender") {
  const TempDir temp;
  write_text(temp / "events.jsonl", "{}\n{\"torn");
  const Lock stuck = take_lock(real_file_system(), temp / "events.jsonl", LockMode::exclusive, false);
  REQUIRE(stuck.held);
  note_event({temp.path}, "mark", "", "after");
  CHECK(EventReader({temp.path}).next().at(0)["detail"] == "after");
}

TEST_CASE("events: a log that can't be written causes one warning among all ranks, and stops nothing") {
  const TempDir temp;
  train(temp.path, 1, {});
  fs::remove(temp / "events.jsonl");
  fs::create_directory(temp / "events.jsonl");
  Warnings all;
  MemoryJob job;
  run_ranks(job, 2, [&](const RankPtr& ranks) {
    ToyTrainer trainer(temp.path, RankTrainer::with(ranks, {.every = 1, .retention = {.keep_last = 2}}));
    trainer.resume();
    trainer.train_to(5);
    trainer.manager.close();
    std::istringstream lines(trainer.warnings.text());
    for (std::string line; std::getline(lines, line);) {
      if (line.find("events.jsonl") != std::string::npos) all.logger()(LogLevel::warning, line);
    }
  });
  CHECK(line_count(all.text()) == 1);
  CHECK(live_steps(temp.path) == Steps{4, 5});
}
