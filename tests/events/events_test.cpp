#include <cmath>
#include <thread>

#include "events/history.hpp"
#include "events/thinning.hpp"
#include "support/toy_trainer.hpp"

namespace {

std::vector<Json> events_named(const fs::path& directory, const std::string& name) {
  std::vector<Json> events = EventReader({directory}).next();
  std::erase_if(events, [&](const Json& it) { return it["event"] != name; });
  return events;
}

}  // namespace

TEST_CASE("steps are logged with their metrics and their time, also by a trainer that throws") {
  const TempDir temp;
  {
    ToyTrainer trainer(temp.path, {.every = 4, .log_every = 2, .readings_every = 5});
    for (trainer.resume(); trainer.at.step < 6;) {
      std::this_thread::sleep_for(std::chrono::milliseconds(2));
      trainer.take_step();
      trainer.manager.after_step(trainer.at, {.learning_rate = 0.1,
                                              .grad_norm = NAN,
                                              .metrics = {{"forward", 3}},
                                              .complete = [](StepInfo& it) { it.loss = 7; }});
    }
  }
  const std::vector<Json> steps = events_named(temp.path, "step");
  REQUIRE(steps.size() == 3);
  CHECK(steps[2]["step"] == 6);
  CHECK(steps[2]["loss"] == 7);
  CHECK(steps[2]["metrics"].dump() == R"({"forward":3.0,"grad_norm":"NaN","learning_rate":0.1})");
  CHECK(steps[2]["step_seconds"] >= 0.002);
  CHECK((steps[0]["saving_seconds"] == 0 && steps[2]["saving_seconds"] > 0));
  CHECK(events_named(temp.path, "readings").at(0)["memory_total"] > 0);
  CHECK(Store(temp.path).find("4").metadata->metrics.at("learning_rate") == 0.1);
}

TEST_CASE("a torn last line costs only itself") {
  const TempDir temp;
  EventReader follower({temp.path});
  write_text(temp / "events.jsonl", R"({"event":"first"})"
                                    "\n"
                                    R"({"event":"to)");
  CHECK(follower.next().size() == 1);
  note_event({temp.path}, "third", "", "");
  CHECK(follower.next().at(0)["event"] == "third");
  CHECK(follower.next().empty());
}

TEST_CASE("the file stays bounded and still spans the run, and a follower misses and repeats nothing") {
  const TempDir temp;
  const Context context{temp.path};
  note_event(context, "started", "", "");
  EventReader follower(context, 0);
  constexpr std::int64_t last = 5000;
  for (std::int64_t step = 1; step <= last; step += 50) {
    std::vector<Json> batch;
    for (std::int64_t it = step; it < step + 50; ++it)
      batch.push_back({{"event", "step"},
                       {"step", it},
                       {"loss", it == 1005 ? 90 : 2},
                       {"padding", std::string(3000, 'x')}});
    append_events(context, batch);
    REQUIRE(fs::file_size(temp / "events.jsonl") <= max_event_bytes);
    REQUIRE((follower.next() == batch));
  }
  CHECK(events_named(temp.path, "started").size() == 1);
  std::int64_t before = 0, widest_gap = 0;
  for (const Json& event : events_named(temp.path, "step"))
    widest_gap =
        std::max(widest_gap, event["step"].get<std::int64_t>() - std::exchange(before, event["step"]));
  CHECK(before == last);
  CHECK_THAT(read_text(temp / "events.jsonl"), ContainsSubstring(R"("step":1005,"loss":90)"));
  CHECK(widest_gap < 32);
}

TEST_CASE("the history follows rollbacks and their undoing") {
  const TempDir temp;
  const auto live_until = [&] {
    History history;
    history.add(EventReader({temp.path}).next());
    Steps ends;
    for (const Attempt& attempt : history.attempts())
      ends.push_back(std::min<std::int64_t>(attempt.live_until, 999));
    return ends;
  };
  train(temp.path, 30, {.every = 10});
  Store(temp.path).rollback("10");
  CHECK(live_until() == Steps{10});
  train(temp.path, 40, {.every = 10});
  CHECK(live_until() == Steps{10, 999});
  Store(temp.path).undo_rollback();
  CHECK(live_until() == Steps{30, -1});
  train(temp.path, 50, {.every = 10});
  CHECK(live_until() == Steps{30, -1, 999});
}

TEST_CASE("thinning goes by the fields of each line, however the JSON is spaced or ordered") {
  std::string events = R"({"event": "alarm", "about": {"event":"deleted"}})"
                       "\n";
  for (int step = 1; events.size() < max_event_bytes; ++step) {
    events +=
        fmt::format(
            R"({{"metrics": {{"step":1, "loss":5}}, "event": "step", "step": {}, "loss": {}, "pad": "{}"}})",
            step, step == 101 ? R"("NaN")" : "2", std::string(4000, 'x')) +
        "\n";
  }
  const std::string kept = thinned(events);
  CHECK(kept.size() <= max_event_bytes / 2);
  for (const char* line : {R"("event": "alarm")", R"("step": 1,)", R"("step": 101,)", R"("step": 512,)"})
    CHECK(kept.find(line) != std::string::npos);
}
